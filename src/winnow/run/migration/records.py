"""Supply the records that earlier releases did not keep: finished runs, measured bytes and the type of scores."""

from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from winnow.report.history import run_records
from winnow.report.tables import Row
from winnow.run.pipeline import Pipeline, stored_artifacts
from winnow.store.contents import INHERITED, Contents
from winnow.store.files import read_record, read_records, write_record
from winnow.store.garbage import RunNeeds


def earlier_runs(results: Path) -> dict[Path, RunNeeds]:
    """Return an earlier release's runs in today's form. One is finished if `runs.csv` has a run of its checkpoints."""
    records = {path: read_record(path) for path in results.glob("runs/*.needs.json")}
    if not (earlier := {path: record for path, record in records.items() if "finished" not in record}):
        return {}
    stored, reported, runs = stored_artifacts(results), _reported(results), {}
    needed = {key for record in records.values() for key in record["keys"]}
    checkpoints = (results / "checkpoints" / key for keys in reported for key in keys)
    # They let any run replace the record of a finished one with the same settings. Then all is kept, as the oldest run.
    if any(stored.fingerprint(path) not in needed for path in checkpoints if path.exists()):
        everything = sorted(set(map(stored.fingerprint, stored.paths())))
        runs[results / "runs" / "earlier.needs.json"] = RunNeeds("earlier", everything, [], 0, 0)
    for path, record in earlier.items():
        record = {"checkpoints": []} | record
        finished = reported.get(frozenset(record["checkpoints"]))
        runs.setdefault(path, RunNeeds(path.name.partition(".")[0], finished=finished, **record))
    return runs


def record_earlier_runs(results: Path) -> None:
    for path, needs in earlier_runs(results).items():
        write_record(path, asdict(needs))


def record_one_verdict(results: Path) -> None:
    """Give each stored run's `_verdict` today's meaning. It was the paired test's word, which `_p` still decides."""
    for path in results.glob("runs/*.summary.json"):
        record = read_record(path)
        if (rows := list(map(_with_one_verdict, record["rows"]))) != record["rows"]:
            write_record(path, record | {"rows": rows})


def _with_one_verdict(row: Row) -> Row:
    if "tolerance" not in row:  # 0.2.0 judged nothing by it
        return {name: None if name.endswith("_verdict") else cell for name, cell in row.items()}
    return {name.replace("_tolerance_verdict", "_verdict"): cell for name, cell in row.items()}  # the later one wins


def record_contents(results: Path) -> None:
    """List the checkpoints and answers that are there, as those that the stored measurements were taken on."""
    if (path := results / INHERITED).exists():
        return
    locations = set()
    for folder in ("checkpoints", "answers"):  # a deleted one has left its checksums
        locations |= {results / folder / seal.stem for seal in results.glob(f"seals/{folder}/*.json")}
        locations |= {stored for stored in results.glob(f"{folder}/*") if stored.suffix != ".partial"}
    write_record(path, {"contents": sorted(map(Contents(results).of, locations))})


def record_scoring_dtype(pipeline: Pipeline) -> None:
    """Let a run's new scores be computed in the type of those that 0.2.0 stored."""
    for job in (job for job in pipeline.answers if job.shares_dtype and job.exists() and not job.dtype_file.exists()):
        write_record(job.dtype_file, {"dtype": read_records(job.path)[0]["dtype"]})
    for harness in (job for job in pipeline.harnesses if job.shares_dtype):
        for scores in (item for item in harness.side_outputs() if item.exists() and not harness.dtype_file.exists()):
            write_record(harness.dtype_file, {"dtype": read_record(scores.path)["settings"]["dtype"]})


def _reported(results: Path) -> dict[frozenset[str], float]:
    """Return when a run with each set of checkpoints last got its rows in `runs.csv`."""
    times = {}
    for record in run_records(results):
        if checkpoints := frozenset(Path(row["checkpoint"]).name for row in record["rows"] if row.get("checkpoint")):
            times[checkpoints] = datetime.fromisoformat(record["finished"]).timestamp()
    return times
