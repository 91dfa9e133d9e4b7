"""Run one stage as a job, with its scratch folder, its saved progress and its checksums."""

import logging
import shutil
import time
from collections.abc import Iterable

from winnow.run.jobs.input_files import with_unchanged_inputs
from winnow.run.resolve.run import Run
from winnow.stages.base.job import Job
from winnow.stages.base.measured import take_back
from winnow.stages.base.stage import Artifact, Stage
from winnow.store.checksums import record_checksums

log = logging.getLogger(__name__)


def run_stage(run: Run, stage: Stage, job: Job) -> None:
    """Make a stage's output in this process, going on from any progress that an earlier attempt saved."""
    started = time.monotonic()
    shutil.rmtree(job.scratch, ignore_errors=True)  # a killed job's
    for unfinished in job.progress.glob("*.partial"):
        unfinished.unlink()
    try:
        with with_unchanged_inputs(run, stage):
            if take_back(stage, job.progress):
                log.info("What it measures has the same bytes as before, so the stored result holds")
            else:
                stage.make(job)
    finally:
        shutil.rmtree(job.scratch, ignore_errors=True)
    if stage.is_result:
        record_checksums(stage.host.results, stage.location)
    shutil.rmtree(job.progress, ignore_errors=True)
    log.info("Done in %.1f s", time.monotonic() - started)


def make_in_process(run: Run, artifacts: Iterable[Artifact], threads: int = 1) -> list[Stage]:
    """Make whatever the artifacts still need, one job after another and without Snakemake. Return those jobs."""
    done = []
    for stage in artifacts:
        if isinstance(stage, Stage) and not stage.exists():
            for prerequisites in stage.prerequisites().values():
                done += make_in_process(run, prerequisites, threads)
            job = Job(stage.host, stage.name, stage.key, threads)
            for folder in (stage.path.parent, job.log.parent):  # as Snakemake does
                folder.mkdir(parents=True, exist_ok=True)
            run_stage(run, stage, job)
            done.append(stage)
    return done
