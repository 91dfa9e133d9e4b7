"""Before a run is planned, make the results folder tell the truth about what is finished."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from winnow.pipeline.graph import Pipeline
from winnow.progress import tell
from winnow.store import checksums
from winnow.store.garbage import record_needs


def prepare_results(pipeline: Pipeline) -> None:
    """Record what a run needs, and clear away what only seems finished. The results folder must be locked."""
    wait_for_orphans(pipeline.results)
    record_needs(pipeline)
    set_aside_damage(pipeline)
    remove_stale_outputs(pipeline)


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
        if not (path.is_file() or any(path.glob("*.json"))):  # Snakemake makes a folder before its job
            checksums.checksum_path(pipeline.results, path).unlink(missing_ok=True)
        elif fault := checksums.damage(pipeline.results, path):
            yield path, fault


def set_aside_damage(pipeline: Pipeline) -> None:
    """Move damaged artifacts into `damaged/`. They are not deleted, since the user may have made the change."""
    for path, fault in damaged(pipeline):
        aside = pipeline.results / "damaged" / f"{time.time_ns()}-{path.name}"
        aside.parent.mkdir(exist_ok=True)
        shutil.move(path, aside)
        checksums.checksum_path(pipeline.results, path).unlink(missing_ok=True)
        tell(f"Notice: {path} is damaged: {fault}. It is now {aside}, and is made again when a run needs it.")


def remove_stale_outputs(pipeline: Pipeline) -> None:
    """Delete the outputs that stand for files which Snakemake can't see, and which are gone."""
    for artifact in pipeline.artifacts:  # upstream first, so that staleness carries on downstream
        if artifact.is_stale():
            artifact.path.unlink(missing_ok=True)
            checksums.checksum_path(pipeline.results, artifact.path).unlink(missing_ok=True)
