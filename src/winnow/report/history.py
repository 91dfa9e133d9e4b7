"""Write `runs.csv`: the summaries of all runs that finished in the results folder."""

from datetime import UTC, datetime
from pathlib import Path

from winnow.report.files import RunFiles
from winnow.report.tables import Row, write_csv
from winnow.store.contents import Contents
from winnow.store.files import read_record, write_record

_SETTINGS = (
    *("revision", "chat_template", "dtype", "dataset", "batch_size", "seq_len", "packing", "seed", "source_weights"),
    "add_general_text",
    *("fit_gb", "vram_gb", "ram_gb", "context", "runtime", "quantiser", "tensor_types"),
    *("multiple_of", "protect", "merge_keep_router", "probe_tokens", "refit_tokens", "mtp"),
    *("heldout", "off_calibration", "limit", "server_command"),
    *("lm_eval_chat_template", "lm_eval_shots", "lm_eval_generation", "lm_eval_metric"),
)


def remember_run(files: RunFiles, key: str, rows: list[Row], plain_text: list[dict[str, Row]]) -> None:
    """Store a finished run's rows, and each one's figures on plain text. A run that is repeated keeps its place."""
    path = files.results / "runs" / f"{key}.summary.json"
    finished = read_record(path)["finished"] if path.exists() else datetime.now(UTC).isoformat(timespec="seconds")
    checkpoints = filter(None, (row.get("checkpoint") for row in rows))
    contents = {name: Contents(files.results).of(files.results / name) for name in checkpoints}
    record: Row = {"run": key, "finished": finished, "settings": files.settings.values}
    record["serving"] = files.serving.model_dump()
    record["on_hub"] = [model.subject.name for model in files.models if model.subject.model.commit]
    if files.importance and files.importance.exists():
        record["importance"] = files.importance.relative_to(files.results).as_posix()
    write_record(path, record | {"rows": rows, "plain_text": plain_text, "contents": contents})


def run_records(results: Path) -> list[Row]:
    """Return the finished runs, the earliest first."""
    records = map(read_record, results.glob("runs/*.summary.json"))
    return sorted(records, key=lambda record: (record["finished"], record["run"]))


def latest_run(results: Path) -> Row | None:
    """Return the finished run that the tables describe, if there is one."""
    marker = next(results.glob("runs/*.reported"), None)
    path = marker and results / "runs" / f"{marker.read_text(encoding='utf-8')}.summary.json"
    return read_record(path) if path and path.exists() else None


def write_runs(files: RunFiles) -> None:
    rows = [
        {name: record[name] for name in ("run", "finished")} | _settings(record) | _still_true(files, record, row)
        for record in run_records(files.results)
        for row in record["rows"]
    ]
    write_csv(
        files.results / "runs.csv", rows, [*dict.fromkeys(["run", "finished", *(name for row in rows for name in row)])]
    )


def _still_true(files: RunFiles, record: Row, row: Row) -> Row:
    """Return a run's row, without its checkpoint if that folder now holds other bytes than were measured."""
    if not (name := row.get("checkpoint")) or not (files.results / name).exists():
        return row
    is_same = Contents(files.results).are_measured(files.results / name, record.get("contents", {}).get(name))
    return row if is_same else row | {"checkpoint": None}


def _settings(record: Row) -> Row:
    return {name: None if (value := record["settings"].get(name)) == {} else value for name in _SETTINGS}
