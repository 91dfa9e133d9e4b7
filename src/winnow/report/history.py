"""Write `runs.csv`: the summaries of all runs that finished in the results folder."""

from datetime import UTC, datetime

from winnow.report.files import RunFiles
from winnow.report.tables import Row, write_csv
from winnow.storage import read_record, write_record

_SETTINGS = (
    *("dataset", "batch_size", "seq_len", "packing", "seed", "heldout", "source_weights"),
    *("multiple_of", "protect", "merge_keep_router", "probe_tokens", "refit_tokens", "mtp"),
    *("revision", "dtype", "limit", "server_command"),
)


def remember_run(files: RunFiles, rows: list[Row]) -> None:
    """Store a finished run's rows. A run that is repeated keeps its place."""
    path = files.results / files.history_pattern.format(key=files.history_key)
    finished = read_record(path)["finished"] if path.exists() else datetime.now(UTC).isoformat(timespec="seconds")
    settings = files.settings.model_dump(mode="json")
    write_record(path, {"run": files.history_key, "finished": finished, "settings": settings, "rows": rows})


def write_runs(files: RunFiles) -> None:
    paths = files.results.glob(files.history_pattern.format(key="*"))
    records = sorted(map(read_record, paths), key=lambda record: (record["finished"], record["run"]))
    rows = [
        {"run": record["run"], "finished": record["finished"]}
        | {name: None if (value := record["settings"].get(name)) == {} else value for name in _SETTINGS}
        | row
        for record in records
        for row in record["rows"]
    ]
    write_csv(files.results / "runs.csv", rows, None if rows else ["run", "finished"])
