"""Run one stage as a job, with its scratch folder, its saved progress and its checksums."""

import logging
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from winnow.run.jobs.input_files import with_unchanged_inputs
from winnow.stages.pipeline.artifact import Artifact, Stage
from winnow.stages.pipeline.job import Job
from winnow.store.checksums import record_checksums
from winnow.store.measured import take_back

log = logging.getLogger(__name__)


def run_stage(stage: Stage, threads: int, gpus: int, log_path: Path) -> None:
    """Make a stage's output in this process, going on from any progress that an earlier attempt saved."""
    results, name, started = stage.pipeline.results, f"{stage.name}-{stage.key}", time.monotonic()
    job = Job(
        threads, gpus, results / "scratch" / name, results / "progress" / name, log_path, stage.settings.save_seconds
    )
    shutil.rmtree(job.scratch, ignore_errors=True)  # a killed job's
    for unfinished in job.progress.glob("*.partial"):
        unfinished.unlink()
    try:
        with with_unchanged_inputs(stage):
            if take_back(stage, job.progress):
                log.info("What it measures has the same bytes as before, so the stored result holds")
            else:
                stage.make(job)
    finally:
        shutil.rmtree(job.scratch, ignore_errors=True)
    if stage.is_result:
        record_checksums(results, stage.location)
    shutil.rmtree(job.progress, ignore_errors=True)
    log.info("Done in %.1f s", time.monotonic() - started)


def make_in_process(artifacts: Iterable[Artifact], threads: int = 1) -> list[Stage]:
    """Make whatever the artifacts still need, one job after another and without Snakemake. Return those jobs."""
    done = []
    for stage in artifacts:
        if isinstance(stage, Stage) and not stage.exists():
            for prerequisites in stage.prerequisites().values():
                done += make_in_process(prerequisites, threads)
            log_path = stage.pipeline.results / "logs" / stage.name / f"{stage.key}.log"
            for folder in (stage.path.parent, log_path.parent):  # as Snakemake does
                folder.mkdir(parents=True, exist_ok=True)
            run_stage(stage, threads, 0, log_path)
            done.append(stage)
    return done
