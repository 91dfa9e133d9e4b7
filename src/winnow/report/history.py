"""Write `runs.csv`: the summaries of all runs that finished in the results folder."""

from datetime import UTC, datetime

from winnow.report.files import RunFiles
from winnow.report.tables import Row, write_csv
from winnow.run.config.settings import HARNESS_OPTIONS
from winnow.store.files import read_record, write_record
from winnow.store.measured import Contents

_SETTINGS = (
    *("dataset", "batch_size", "seq_len", "packing", "seed", "heldout", "source_weights"),
    *("multiple_of", "protect", "merge_keep_router", "probe_tokens", "refit_tokens", "mtp"),
    *("revision", "dtype", "limit", "server_command"),
)
# After the summary's columns, so that those keep their places.
_LATER_SETTINGS = ("off_calibration", *HARNESS_OPTIONS, "fit_gb", "runtime", "chat_template")


def remember_run(files: RunFiles, rows: list[Row]) -> None:
    """Store a finished run's rows. A run that is repeated keeps its place."""
    path = files.results / files.history_pattern.format(key=files.history_key)
    finished = read_record(path)["finished"] if path.exists() else datetime.now(UTC).isoformat(timespec="seconds")
    checkpoints = filter(None, (row.get("checkpoint") for row in rows))
    contents = {name: Contents(files.results).of(files.results / name) for name in checkpoints}
    record = {"run": files.history_key, "finished": finished, "settings": files.settings.model_dump(mode="json")}
    write_record(path, record | {"rows": rows, "contents": contents})


def write_runs(files: RunFiles) -> None:
    paths = files.results.glob(files.history_pattern.format(key="*"))
    records = sorted(map(read_record, paths), key=lambda record: (record["finished"], record["run"]))
    pairs = [(record, _still_true(files, record, row)) for record in records for row in record["rows"]]
    rows = [
        {name: record[name] for name in ("run", "finished")} | _cells(record, _SETTINGS) | row for record, row in pairs
    ]
    columns = list(dict.fromkeys(["run", "finished", *(name for row in rows for name in row)]))
    rows = [row | _cells(record, _LATER_SETTINGS) for row, (record, _) in zip(rows, pairs, strict=True)]
    write_csv(files.results / "runs.csv", rows, [*columns, *_LATER_SETTINGS] if rows else columns)


def _still_true(files: RunFiles, record: Row, row: Row) -> Row:
    """Return a run's row, without its checkpoint if that folder now holds other bytes than were measured."""
    if not (name := row.get("checkpoint")) or not (files.results / name).exists():
        return row
    is_same = Contents(files.results).are_measured(files.results / name, record.get("contents", {}).get(name))
    return row if is_same else row | {"checkpoint": None}


def _cells(record: Row, settings: tuple[str, ...]) -> Row:
    return {name: None if (value := record["settings"].get(name)) == {} else value for name in settings}
