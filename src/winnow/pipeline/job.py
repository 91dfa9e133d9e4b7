"""A job's side of a run: its settings, its log, and the few lines that explain its failure."""

import gc
import logging
import os
import pkgutil
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from winnow import hub
from winnow.errors import WinnowError, first_line
from winnow.jobs.devices import claiming
from winnow.jobs.handover import received
from winnow.pipeline.artifacts import Artifacts
from winnow.pipeline.keys import split_key
from winnow.pipeline.subjects import Subject
from winnow.resolve.run import Model
from winnow.saves import Saves
from winnow.storage import write_text
from winnow.store import checksums

log = logging.getLogger(__name__)

_SAVE_MEMORY = "To need less, lower batch_tokens, max_memory_gb or probe_tokens."


@dataclass(frozen=True)
class Job:
    artifacts: Artifacts
    key: str  # of the artifact to make
    output: Path
    threads: int
    scratch: Path  # for what does not fit in memory; it goes when the job ends
    log: Path
    gpus: int = 0
    shard: tuple[int, int] = (0, 1)  # which, of how many

    @property
    def progress(self) -> Path:
        """It outlives a failure or a kill, and goes when the job succeeds."""
        return self.artifacts.results / "progress" / self.scratch.name

    def saves(self) -> Saves:
        return Saves(self.progress, self.artifacts.settings.save_seconds)

    def forget_saves(self) -> None:
        for path in self.progress.glob("*.*"):
            path.unlink()

    def record_checksums(self, artifact: Path) -> None:
        checksums.record_checksums(self.artifacts.results, artifact)

    @property
    def model_folder(self) -> Path:
        """The original model."""
        return folder_of(self.artifacts.run.model)

    def folder(self, subject: Subject) -> Path:
        if subject.variant:
            return self.artifacts.path("checkpoint", subject.variant.checkpoint).parent
        return folder_of(subject.model)


def folder_of(model: Model) -> Path:
    return hub.model_folder(model.name, model.commit) if model.commit else Path(model.name).expanduser()


def failures_folder(artifacts: Artifacts) -> Path:
    return artifacts.results / "logs" / "failures"


def run_job(snakemake: Any, stage: str) -> None:
    """Run a stage, named as `module:function`. Tracebacks go to the log, and only the cause to the user."""
    log_path = Path(snakemake.log[0])
    # A job can outlive a run that was killed. The next run's job waits for it, so that both never write at once.
    with FileLock(log_path.with_suffix(".lock")):
        if not Path(snakemake.output[0]).exists():  # Snakemake has just deleted any that is not that job's
            _run(snakemake, stage, log_path)


def _run(snakemake: Any, stage: str, log_path: Path) -> None:
    # Snakemake deletes the log before each attempt, and with it the reason why the last one ended.
    paths = (log_path, log_path.with_suffix(".attempts"))
    files = [logging.FileHandler(path, encoding="utf-8", errors="backslashreplace") for path in paths]
    logging.basicConfig(handlers=files, format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("winnow").setLevel(logging.INFO)
    shown = logging.StreamHandler()  # a slower path that had to be taken is worth knowing of at once
    shown.setLevel(logging.WARNING)
    shown.setFormatter(logging.Formatter("Warning: %(message)s"))
    shown.addFilter(lambda record: record.levelno == logging.WARNING)
    logging.getLogger("winnow").addHandler(shown)
    logging.captureWarnings(True)
    artifacts = Artifacts(received(snakemake.config))
    key = snakemake.wildcards.get("key", "")
    scratch = artifacts.results / "scratch" / f"{snakemake.rule}-{key}"
    shutil.rmtree(scratch, ignore_errors=True)  # a killed job's
    whole_key, shard = split_key(key)
    output, gpus = Path(snakemake.output[0]), int(snakemake.resources.get("gpu") or 0)
    threads = max(snakemake.threads, snakemake.resources.get("cpus_per_task") or 0)
    job = Job(artifacts, whole_key, output, threads, scratch, log_path, gpus, shard)
    for unfinished in job.progress.glob("*.partial"):
        unfinished.unlink()
    failure = failures_folder(artifacts) / f"{snakemake.rule}-{key}.txt"

    def record(cause: str) -> None:
        write_text(failure, f"{snakemake.rule} failed: {cause}\n  Log: {log_path}")

    # Written first, since a killed process writes nothing.
    record(f"it was killed, perhaps for lack of memory. {_SAVE_MEMORY}")
    log.info("%s %s: started as process %d", snakemake.rule, key, os.getpid())
    started = time.monotonic()
    try:
        with claiming(artifacts.settings, artifacts.run.devices, gpus):
            log.info("Its devices: %s", os.environ.get(artifacts.run.devices.variable) or "none are set aside")
            _imported(stage)(job)
        if (made := artifacts.whole(output)) in artifacts.everything():
            job.record_checksums(made)
    except KeyboardInterrupt:
        record("it was interrupted. Run the same command to go on.")
        sys.exit(130)
    except Exception as error:
        log.exception("Failed")
        cause = str(error) if isinstance(error, WinnowError) else f"{type(error).__name__}: {first_line(error)}"
        if "OutOfMemory" in type(error).__name__ or isinstance(error, MemoryError):  # by name, to spare an import
            cause += f" {_SAVE_MEMORY}"
        record(cause)
        sys.exit(f"{snakemake.rule} failed: {cause}")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    shutil.rmtree(job.progress, ignore_errors=True)
    failure.unlink(missing_ok=True)
    log.info("Done in %.1f s", time.monotonic() - started)


def _imported(stage: str) -> Callable[[Job], None]:
    """The collector would spend a quarter of the import's time on objects that live as long as the job."""
    gc.disable()
    try:
        return pkgutil.resolve_name(stage)
    finally:
        gc.freeze()
        gc.enable()
