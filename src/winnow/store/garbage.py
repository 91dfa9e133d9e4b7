"""Record which stored artifacts each run needs, so that `winnow gc` can tell what none does."""

import math
import re
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from winnow.store.contents import HELD
from winnow.store.files import fingerprint, read_record, write_record

_ALWAYS_KEPT = {"layouts", "runs"}
_UNFINISHED = {"progress", "shards", HELD}
_RATIO_AT_END = re.compile(r".*-0\.\d+")


class StoredArtifacts:
    """Finds the artifacts in a results folder, of any run. `outputs` are the path patterns of every kind."""

    def __init__(self, results: Path, outputs: Iterable[str]) -> None:
        patterns = [output.partition("/{key}") for output in outputs]
        self.results = results
        self.folders = sorted({folder for folder, _, _ in patterns} - _ALWAYS_KEPT | {"progress", "scratch", HELD})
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


@dataclass(frozen=True)
class RunNeeds:
    """What one run needs, with its data and its model as they were then."""

    settings: str  # a fingerprint, which the runs that differ only in their data or their model's files share
    keys: list[str]  # the fingerprints of its artifacts
    checkpoints: list[str]  # their keys
    # When it last
    started: float = 0
    finished: float | None = None  # with its report
    written: float | None = None  # its checkpoints, as the target of the command

    @property
    def last_used(self) -> float:
        return max(self.started, self.finished or 0, self.written or 0)


def record_needs(results: Path, needs: RunNeeds, event: Literal["started", "finished", "written"] = "started") -> None:
    """Record what a run needs, and that it has got this far now."""
    path = results / "runs" / f"{fingerprint(needs.settings, needs.keys)}.needs.json"
    write_record(path, (read_record(path) if path.exists() else asdict(needs)) | {event: time.time()})


def recorded_runs(results: Path, known: dict[Path, RunNeeds]) -> dict[Path, RunNeeds]:
    """Return every run by the path of its record. Those that are `known` are not read."""
    paths = (path for path in results.glob("runs/*.needs.json") if path not in known)
    return known | {path: RunNeeds(**read_record(path)) for path in paths}


def _is_displaced(run: RunNeeds, others: list[RunNeeds], keep: int | None) -> bool:
    """Return whether a later run has its settings, or `keep` runs are later. Those that need the same count once."""
    ends = [(max(other.finished or 0, (run.finished is None and other.written) or 0), other) for other in others]
    later = [(end, other) for end, other in ends if end > run.last_used]
    count = min(len({end for end, _ in later}), len({tuple(other.keys) for _, other in later}))
    return any(other.settings == run.settings for _, other in later) or count >= (keep or math.inf)


def _is_whole(checkpoint: Path) -> bool:
    has_weights = any(path.suffix in (".safetensors", ".gguf") for path in checkpoint.glob("*"))
    return has_weights and (checkpoint / "winnow.json").exists()


def unneeded(stored: StoredArtifacts, runs: dict[Path, RunNeeds], keep: int | None) -> tuple[list[Path], list[Path]]:
    """Return the artifacts and leftovers that no kept run needs, and the records of the other runs.

    Only a finished run displaces a finished one, and only while it has its checkpoints. One whose target was its
    checkpoints displaces the unfinished.
    """
    folder = stored.results / "checkpoints"
    whole = [
        run for run in runs.values() if run.checkpoints and all(_is_whole(folder / key) for key in run.checkpoints)
    ]
    dropped = [path for path, run in runs.items() if _is_displaced(run, whole, keep)]
    needed = {key for path, run in runs.items() if path not in dropped for key in run.keys}

    paths = stored.paths()
    results = (path for path in paths if path.parent.name not in _UNFINISHED and path.suffix != ".partial")
    finished = {stored.fingerprint(path) for path in results if path.is_file()}

    def is_garbage(path: Path) -> bool:
        if path.parent.name in _UNFINISHED and stored.fingerprint(path) in finished:
            return True  # that work was finished since, as by another number of shards
        return stored.fingerprint(path) not in needed or path.suffix == ".partial" or path.parent.name == "scratch"

    return list(filter(is_garbage, paths)), dropped
