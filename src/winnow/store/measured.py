"""Tie each measurement to the bytes that it was taken on.

A key says how a model is made, but making it again may give other bytes, as another converter or GPU does. So a
measurement whose subject is gone or has changed waits in `held/`, and its job takes it back if the bytes are the same.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

from winnow.stages.pipeline.artifact import Artifact, Stage
from winnow.stages.pipeline.graph import Pipeline
from winnow.store import checksums
from winnow.store.files import fingerprint, read_record, write_record

HELD = "held"

_SUBJECT_FOLDERS = ("checkpoints", "answers")
_WEIGHTS = (".safetensors", ".gguf")


def subject_path(results: Path, measurement: Path) -> Path:
    """Return the file that says which content a measurement was taken on."""
    return results / "seals" / "measured" / f"{measurement.relative_to(results)}.json"


class Contents:
    """Gives the digests of a results folder's checkpoints and answers, and compares them with recorded ones."""

    def __init__(self, results: Path) -> None:
        self._results = results

    def of(self, location: Path) -> str:
        """Return the digest of a file, or of a checkpoint's weights and config. Keys cover its tokenizer."""
        files = checksums.file_digests(self._results, location).items()
        deciding = (digest for name, digest in files if name in (".", "config.json") or name.endswith(_WEIGHTS))
        return fingerprint(sorted(deciding))

    def are_measured(self, location: Path, recorded: str | None) -> bool:
        """Return whether these are the bytes that a measurement recorded, or that it found if it recorded none."""
        return self.of(location) == recorded if recorded else self.of(location) in self.inherited()

    def inherited(self) -> list[str]:
        """Return the contents from releases whose measurements did not record them. The first call lists them."""
        results, seals = self._results, self._results / "seals"
        if (path := seals / "inherited.json").exists():
            return read_record(path)["contents"]
        locations = set()
        for folder in _SUBJECT_FOLDERS:  # a deleted one has left its checksums
            locations |= {results / folder / seal.stem for seal in seals.glob(f"{folder}/*.json")}
            locations |= {stored for stored in results.glob(f"{folder}/*") if stored.suffix != ".partial"}
        write_record(path, {"contents": (contents := sorted(map(self.of, locations)))})
        return contents


def doubtful(pipeline: Pipeline) -> Iterator[Artifact]:
    """Yield each stored measurement whose subject has other bytes, or may get them. Upstream ones come first."""
    contents = Contents(pipeline.results)
    for artifact in pipeline.artifacts:
        if (subject := artifact.measures) and artifact.exists():
            recorded = _recorded(artifact)
            if subject.exists():
                holds = contents.are_measured(subject.location, recorded)
            else:
                holds = bool(recorded) and subject.is_reproducible
            if not holds:
                yield artifact


def hold_doubtful(pipeline: Pipeline) -> list[Artifact]:
    """Move the doubtful measurements into `held/`, and return them."""
    moved = []
    for artifact in doubtful(pipeline):
        _held_path(artifact).parent.mkdir(exist_ok=True)
        artifact.path.replace(_held_path(artifact))
        checksums.checksum_path(pipeline.results, artifact.path).unlink(missing_ok=True)
        moved.append(artifact)
    return moved


def take_back(stage: Stage, progress: Path) -> bool:
    """Before a job, restore what was measured on the same bytes and delete what was not. Return whether it is done."""
    results, is_done = stage.pipeline.results, False
    contents = Contents(results)
    for artifact in (*stage.side_outputs(), stage):
        if not (subject := artifact.measures):
            continue
        held = _held_path(artifact)
        if not contents.are_measured(subject.location, _recorded(artifact)):
            for path in (held, artifact.path):
                path.unlink(missing_ok=True)
            shutil.rmtree(progress, ignore_errors=True)
        write_record(subject_path(results, artifact.path), {"content": contents.of(subject.location)})
        if held.exists() and not (artifact is stage and stage.side_outputs()):  # some of those may be missing
            artifact.path.parent.mkdir(exist_ok=True)
            held.replace(artifact.path)
            if artifact.is_result:
                checksums.record_checksums(results, artifact.path)
            is_done = artifact is stage
        held.unlink(missing_ok=True)
    return is_done


def _recorded(measurement: Artifact) -> str | None:
    path = subject_path(measurement.pipeline.results, measurement.path)
    return read_record(path)["content"] if path.exists() else None


def _held_path(measurement: Artifact) -> Path:
    return measurement.pipeline.results / HELD / measurement.path.name
