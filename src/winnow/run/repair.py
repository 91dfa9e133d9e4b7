"""Before a run is planned, make the results folder tell the truth about what is finished."""

import shutil
import time
from collections.abc import Iterator
from itertools import chain, filterfalse
from pathlib import Path

from winnow.progress import tell
from winnow.run import migration
from winnow.run.pipeline import Pipeline
from winnow.run.stored_tasks import replace_samples_with_tasks, unchecked_notices
from winnow.stages.base.measured import doubtful, hold_doubtful
from winnow.stages.base.stage import Artifact
from winnow.store import checksums
from winnow.store.garbage import record_needs
from winnow.store.locks import wait_for_orphans


def open_results(pipeline: Pipeline) -> Pipeline:
    """Migrate and repair the results folder, which must be locked. Return the pipeline with the keys that it now has.

    Each step can be interrupted and repeated.
    """
    wait_for_orphans(pipeline.results)
    migration.migrate_folder(pipeline.results)
    pipeline = _repaired(migration.with_stored_keys(pipeline))
    # Held-out rows and their keys depend on calibration's, so those come last.
    while (
        migration.replace_changed_samples(pipeline, pipeline.samples)
        or replace_samples_with_tasks(pipeline)
        or migration.replace_changed_samples(pipeline, pipeline.heldout)
    ):
        pipeline = _repaired(pipeline.rebuilt())
    migration.record_scoring_dtype(pipeline)
    for checkpoint in pipeline.checkpoints.values():  # now that the damaged ones are set aside
        migration.renew_card(checkpoint.location)
    return pipeline


def look_at_results(pipeline: Pipeline) -> Pipeline:
    """Foresee what `open_results` would do, for a dry run. That takes no lock, and must discard what it writes."""
    pipeline = migration.with_stored_keys(pipeline)
    for path, fault in _damaged(pipeline):
        tell(f"Notice: {path} is damaged: {fault}. A run would set it aside, and make it again.")
        pipeline.host.outdated.update(artifact.path for artifact in pipeline.artifacts if artifact.location == path)
    for notice in unchecked_notices(pipeline) + migration.redraw_notices(pipeline):
        tell(f"Notice: {notice}")
    for artifact in chain(doubtful(pipeline.artifacts), _stale(pipeline)):
        pipeline.host.outdated.add(artifact.path)
    return pipeline


def _repaired(pipeline: Pipeline) -> Pipeline:
    """Record what a run needs, and clear away what only seems finished."""
    record_needs(pipeline.results, pipeline.report.needs)
    _set_aside_damage(pipeline)
    hold_doubtful(pipeline.artifacts)
    for artifact in _stale(pipeline):
        artifact.path.unlink()
        checksums.checksum_path(pipeline.results, artifact.path).unlink(missing_ok=True)
    return pipeline


def _damaged(pipeline: Pipeline) -> Iterator[tuple[Path, str]]:
    """Yield each of the run's damaged artifacts, with what is wrong with it."""
    for path in pipeline.stored_results():
        if _is_stored(path) and (fault := checksums.damage(pipeline.results, path)):
            yield path, fault


def _set_aside_damage(pipeline: Pipeline) -> None:
    """Move damaged artifacts into `damaged/`. They are not deleted, since the user may have made the change."""
    for path, fault in _damaged(pipeline):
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
