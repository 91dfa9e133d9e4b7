"""Tie each measurement to the bytes that it was taken on.

A key says how a model is made, but making it again may give other bytes, as another converter or GPU does. So a
measurement whose subject is gone or has changed waits in `held/`, and its job takes it back if the bytes are the same.
"""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from winnow.stages.base.stage import Artifact, Stage
from winnow.store import checksums
from winnow.store.contents import HELD, Contents


def doubtful(artifacts: Iterable[Artifact]) -> Iterator[Artifact]:
    """Yield each stored measurement whose subject has other bytes, or may get them."""
    for artifact in artifacts:
        if (subject := artifact.measures) and artifact.exists():
            contents = Contents(artifact.host.results)
            recorded = contents.recorded_by(artifact.path)
            if subject.exists():
                holds = contents.are_measured(subject.location, recorded)
            else:
                holds = bool(recorded) and subject.is_reproducible
            if not holds:
                yield artifact


def hold_doubtful(artifacts: Iterable[Artifact]) -> list[Artifact]:
    """Move the doubtful measurements into `held/`, and return them. Upstream ones must come first."""
    moved = []
    for artifact in doubtful(artifacts):
        _held_path(artifact).parent.mkdir(exist_ok=True)
        artifact.path.replace(_held_path(artifact))
        checksums.checksum_path(artifact.host.results, artifact.path).unlink(missing_ok=True)
        moved.append(artifact)
    return moved


def take_back(stage: Stage, progress: Path) -> bool:
    """Before a job, restore what was measured on the same bytes and delete what was not. Return whether it is done."""
    results, is_done = stage.host.results, False
    contents = Contents(results)
    for artifact in (*stage.side_outputs(), stage):
        if not (subject := artifact.measures):
            continue
        held = _held_path(artifact)
        if not contents.are_measured(subject.location, contents.recorded_by(artifact.path)):
            for path in (held, artifact.path):
                path.unlink(missing_ok=True)
            shutil.rmtree(progress, ignore_errors=True)
        contents.record(artifact.path, subject.location)
        if held.exists() and not (artifact is stage and stage.side_outputs()):  # some of those may be missing
            artifact.path.parent.mkdir(exist_ok=True)
            held.replace(artifact.path)
            if artifact.is_result:
                checksums.record_checksums(results, artifact.path)
            is_done = artifact is stage
        held.unlink(missing_ok=True)
    return is_done


def _held_path(measurement: Artifact) -> Path:
    return measurement.host.results / HELD / measurement.path.name
