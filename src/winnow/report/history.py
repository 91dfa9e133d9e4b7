"""`runs.csv`: the summaries of all runs that finished in the results folder."""

from datetime import UTC, datetime

from winnow.pipeline.artifacts import Artifacts
from winnow.report.tables import Row, write_csv
from winnow.storage import read_record, write_record

_SETTINGS = (
    *("dataset", "batch_size", "seq_len", "packing", "seed", "heldout", "source_weights"),
    *("multiple_of", "protect", "merge_keep_router", "probe_tokens", "refit_tokens", "mtp"),
    *("revision", "dtype", "limit", "server_command"),
)


def remember_run(artifacts: Artifacts, rows: list[Row]) -> None:
    """A run that is repeated keeps its place."""
    path = artifacts.path("history", artifacts.history)
    finished = read_record(path)["finished"] if path.exists() else datetime.now(UTC).isoformat(timespec="seconds")
    settings = artifacts.settings.model_dump(mode="json")
    write_record(path, {"run": artifacts.history, "finished": finished, "settings": settings, "rows": rows})


def write_runs(artifacts: Artifacts) -> None:
    records = sorted(map(read_record, artifacts.stored("history")), key=lambda own: (own["finished"], own["run"]))
    rows = [
        {"run": record["run"], "finished": record["finished"]}
        | {name: None if (value := record["settings"].get(name)) == {} else value for name in _SETTINGS}
        | row
        for record in records
        for row in record["rows"]
    ]
    write_csv(artifacts.results / "runs.csv", rows, None if rows else ["run", "finished"])
