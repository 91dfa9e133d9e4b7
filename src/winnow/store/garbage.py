"""Record which stored artifacts each run needs, so that `winnow gc` can tell what none does."""

import re
import time
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from winnow.config import MACHINE_KEYS
from winnow.pipeline.graph import Pipeline
from winnow.storage import fingerprint, read_record, write_record

_ALWAYS_KEPT = {"layouts", "runs"}
_UNFINISHED = {"progress", "shards"}
_RATIO_AT_END = re.compile(r".*-0\.\d+")


class StoredArtifacts:
    """Finds the artifacts in a results folder, of any run. `outputs` are the path patterns of every kind."""

    def __init__(self, results: Path, outputs: Iterable[str]) -> None:
        patterns = [output.partition("/{key}") for output in outputs]
        self.results = results
        self.folders = sorted({folder for folder, _, _ in patterns} - _ALWAYS_KEPT | {"progress", "scratch"})
        endings = "|".join({re.escape(ending) for _, _, ending in patterns if ending.startswith(".")})
        # An artifact, its draft, its shards and its saved progress share a fingerprint.
        self._name = re.compile(rf"(?P<stem>.*)-(?P<digest>[0-9a-f]{{12}})(@\d+of\d+)?({endings})?(\.\d+\.partial)?")

    def paths(self) -> list[Path]:
        found = (path for folder in self.folders for path in self.results.glob(f"{folder}/*"))
        return sorted(filter(self.fingerprint, found))

    def fingerprint(self, path: Path) -> str:
        """Return a path's fingerprint, or nothing for a name that Winnow would not give, such as a user's copy."""
        name = self._name.fullmatch(path.name)
        if not name or (path.parent.name == "checkpoints" and not _RATIO_AT_END.fullmatch(name["stem"])):
            return ""
        return name["digest"]


def record_needs(pipeline: Pipeline) -> None:
    """Record what a run needs, in the place of a run with the same settings whose data or model has changed."""
    results, run = pipeline.results, pipeline.run
    stored = StoredArtifacts(results, (kind.output for kind in pipeline.kinds))
    adopt_unrecorded(stored)
    models = [Path(model.name).expanduser().resolve() for model in (run.model, *run.compared.values())]
    keys = sorted(set(map(stored.fingerprint, (*pipeline.stored_results(), *models))) - {""})
    checkpoints = [job.key for job in pipeline.checkpoints()]
    # With the release, so that what an earlier version of a method made stays a separate run.
    name = fingerprint(pipeline.unrestricted_settings.model_dump(exclude=MACHINE_KEYS), version("winnow-moe"))
    write_record(
        results / "runs" / f"{name}.needs.json", {"started": time.time(), "keys": keys, "checkpoints": checkpoints}
    )


def adopt_unrecorded(stored: StoredArtifacts) -> None:
    """Count what a release without these records stored as one run, the oldest."""
    if not any(stored.results.glob("runs/*.needs.json")) and (keys := set(map(stored.fingerprint, stored.paths()))):
        write_record(stored.results / "runs" / "earlier.needs.json", {"started": 0, "keys": sorted(keys)})


def run_records(results: Path) -> dict[Path, dict[str, Any]]:
    return {path: read_record(path) for path in results.glob("runs/*.needs.json")}


def unneeded(stored: StoredArtifacts, keep: int | None) -> tuple[list[Path], list[Path]]:
    """Return the artifacts and leftovers that no kept run needs, and the records of the other runs.

    Only a run whose checkpoints are written counts towards `keep`, so that a false start displaces nothing.
    Runs that need the same artifacts count once.
    """
    records = run_records(stored.results)
    latest_by_needs = {
        tuple(record["keys"]): record["started"]
        for record in sorted(records.values(), key=lambda record: record["started"])
        if all(any(stored.results.glob(f"checkpoints/{key}/*")) for key in record.get("checkpoints", []))
    }
    counted = sorted(latest_by_needs.values())
    since = counted[-keep] if keep and keep <= len(counted) else 0
    dropped = [path for path, record in records.items() if record["started"] < since]
    needed = {key for path, record in records.items() if path not in dropped for key in record["keys"]}

    paths = stored.paths()
    results = (path for path in paths if path.parent.name not in _UNFINISHED and path.suffix != ".partial")
    finished = {stored.fingerprint(path) for path in results if path.is_file()}

    def is_garbage(path: Path) -> bool:
        if path.parent.name in _UNFINISHED and stored.fingerprint(path) in finished:
            return True  # another number of shards finished that work
        return stored.fingerprint(path) not in needed or path.suffix == ".partial" or path.parent.name == "scratch"

    return list(filter(is_garbage, paths)), dropped
