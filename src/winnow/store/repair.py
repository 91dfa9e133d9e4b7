"""Before a run is planned, make the results folder tell the truth about what is finished."""

import shutil
import time
from collections.abc import Iterator
from itertools import chain, filterfalse
from pathlib import Path

from filelock import FileLock, Timeout

from winnow.progress import tell
from winnow.stages.pipeline.artifact import Artifact
from winnow.stages.pipeline.graph import Pipeline
from winnow.store import checksums
from winnow.store.garbage import record_needs
from winnow.store.measured import Contents, doubtful, hold_doubtful
from winnow.store.secrets import remove_stored_secrets


def prepare_results(pipeline: Pipeline) -> None:
    """Record what a run needs, and clear away what only seems finished. The results folder must be locked."""
    wait_for_orphans(pipeline.results)
    remove_stored_secrets(pipeline.results)
    record_needs(pipeline)
    Contents(pipeline.results).inherited()  # while deleted checkpoints still have their checksums
    set_aside_damage(pipeline)
    hold_doubtful(pipeline)
    for artifact in _stale(pipeline):
        artifact.path.unlink()
        checksums.checksum_path(pipeline.results, artifact.path).unlink(missing_ok=True)


def foresee_repairs(pipeline: Pipeline) -> None:
    """For a dry run, mark as outdated all that `prepare_results` would clear away."""
    for path, fault in damaged(pipeline):
        tell(f"Notice: {path} is damaged: {fault}. A run would set it aside, and make it again.")
        pipeline.outdated |= {artifact.path for artifact in pipeline.artifacts if artifact.location == path}
    for artifact in chain(doubtful(pipeline), _stale(pipeline)):
        pipeline.outdated.add(artifact.path)


def wait_for_orphans(results: Path) -> None:
    """Wait for jobs that outlived a killed run, since what they finish need not be done again."""
    for path in sorted(results.glob("logs/*/*.lock")):
        try:
            FileLock(path, timeout=0).acquire().lock.release()
        except Timeout:
            tell(f"Notice: waiting for a job of an earlier run. See {path.with_suffix('.log')}.")
            FileLock(path).acquire(poll_interval=0.5).lock.release()


def damaged(pipeline: Pipeline) -> Iterator[tuple[Path, str]]:
    """Yield each of the run's damaged artifacts, with what is wrong with it."""
    for path in pipeline.stored_results():
        if _is_stored(path) and (fault := checksums.damage(pipeline.results, path)):
            yield path, fault


def set_aside_damage(pipeline: Pipeline) -> None:
    """Move damaged artifacts into `damaged/`. They are not deleted, since the user may have made the change."""
    for path, fault in damaged(pipeline):
        aside = pipeline.results / "damaged" / f"{time.time_ns()}-{path.name}"
        aside.parent.mkdir(exist_ok=True)
        shutil.move(path, aside)
        tell(f"Notice: {path} is damaged: {fault}. It is now {aside}, and is made again when a run needs it.")
    for path in filterfalse(_is_stored, pipeline.stored_results()):
        checksums.checksum_path(pipeline.results, path).unlink(missing_ok=True)


def _is_stored(path: Path) -> bool:
    return path.is_file() or any(path.glob("*.json"))  # Snakemake makes a folder before its job


def _stale(pipeline: Pipeline) -> Iterator[Artifact]:
    """Yield the outputs that stand for files which are gone. Upstream ones come first, so that staleness carries on."""
    return (artifact for artifact in pipeline.artifacts if artifact.exists() and artifact.is_stale())
