"""The process that Snakemake starts for a job: its log, its devices, and the few lines that explain its failure."""

import logging
import os
import resource
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock

from winnow.engine.garbage_collector import collect_rarely
from winnow.errors import WinnowError, first_line
from winnow.progress import send_stderr_to, terminal
from winnow.run.forecast import jobs_at_once
from winnow.run.jobs.devices import claiming
from winnow.run.jobs.handover import received
from winnow.run.jobs.runner import run_stage
from winnow.run.pipeline import Pipeline
from winnow.run.resolve.run import Run
from winnow.stages.base.job import Job
from winnow.stages.base.stage import Stage
from winnow.store.files import write_text

log = logging.getLogger(__name__)

QUIET_VARIABLE = "WINNOW_QUIET"  # set where the submitting process shows each job's end, and explains its failure

_SAVE_MEMORY = "To need less, lower batch_tokens, max_memory_gb, max_host_memory_gb or probe_tokens."
_SPIN_COUNT = "10000"


def failures_folder(results: Path) -> Path:
    return results / "logs" / "failures"


def running_folder(results: Path) -> Path:
    """Return the folder in which a job has a file until it ends, so that one that is killed leaves it behind."""
    return results / "logs" / "running"


def failure_causes(results: Path) -> list[str]:
    """Return why each job of a run that has ended has failed."""
    for path in running_folder(results).glob("*.txt"):
        cause = f"it was killed, perhaps for lack of memory. {_SAVE_MEMORY}"
        stage, log_path = path.name.partition("-")[0], path.read_text(encoding="utf-8")
        write_text(failures_folder(results) / path.name, _message(stage, cause, log_path))
        path.unlink(missing_ok=True)
    return [path.read_text(encoding="utf-8") for path in sorted(failures_folder(results).glob("*"))]


def _message(stage: str, cause: str, log_path: Path | str) -> str:
    return f"{stage} failed: {cause}\n  Log: {log_path}"


def run_job(snakemake: Any) -> None:
    """Run the stage that makes the job's output. Tracebacks go to the log, and only the cause to the user."""
    collect_rarely()
    # An idle OpenMP thread spins for milliseconds, which starves its partner whenever other work shares the cores.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)
    log_path, output = Path(snakemake.log[0]), Path(snakemake.output[0])
    # A job can outlive a run that was killed. The next run's job waits for it, so that both never write at once.
    with FileLock(log_path.with_suffix(".lock")):
        if output.exists():  # Snakemake has just deleted any that is not that job's
            return
        pipeline = Pipeline(*received(snakemake.config))
        if (stage := pipeline.job_for(output)) is None:
            sys.exit(f"{output} is not an output of this run. Use the settings that its name was made with.")
        threads = max(snakemake.threads, snakemake.resources.get("cpus_per_task") or 0)
        gpus = int(snakemake.resources.get("gpu") or 0)
        job = Job(stage.host, stage.name, stage.key, threads, gpus, jobs_at_once(stage, pipeline.jobs(), gpus))
        _start_logging(log_path)
        _run_and_explain(pipeline.run, stage, job)


def _start_logging(log_path: Path) -> None:
    if os.environ.get(QUIET_VARIABLE):
        send_stderr_to(log_path)
    # Snakemake deletes the log before each attempt, and with it the reason why the last one ended.
    paths = (log_path, log_path.with_suffix(".attempts"))
    files = [logging.FileHandler(path, encoding="utf-8", errors="backslashreplace") for path in paths]
    logging.basicConfig(handlers=files, format="%(asctime)s %(levelname)s %(message)s", force=True)
    shown = logging.StreamHandler(terminal())  # a slower path that had to be taken is worth knowing of at once
    shown.setFormatter(logging.Formatter("Warning: %(message)s"))
    shown.addFilter(lambda record: record.levelno == logging.WARNING)
    logging.getLogger("winnow").setLevel(logging.INFO)
    logging.getLogger("winnow").addHandler(shown)
    logging.captureWarnings(True)


def _run_and_explain(run: Run, stage: Stage, job: Job) -> None:
    failure = failures_folder(stage.host.results) / f"{stage.name}-{stage.key}.txt"

    def record(cause: str) -> str:
        write_text(failure, message := _message(stage.name, cause, job.log))
        return message

    failure.unlink(missing_ok=True)  # an earlier attempt's
    write_text(running := running_folder(stage.host.results) / failure.name, str(job.log))
    log.info("%s %s: started as process %d", stage.name, stage.key, os.getpid())
    try:
        with claiming(stage.host.device, run.devices, job.gpus):
            log.info("Its devices: %s", os.environ.get(run.devices.variable) or "none are set aside")
            run_stage(run, stage, job)
    except KeyboardInterrupt:
        record("it was interrupted. Run the same command to go on.")
        sys.exit(130)
    except Exception as error:
        log.exception("Failed")
        cause = str(error) if isinstance(error, WinnowError) else f"{type(error).__name__}: {first_line(error)}"
        if "OutOfMemory" in type(error).__name__ or isinstance(error, MemoryError):  # by name, to spare an import
            cause += f" {_SAVE_MEMORY}"
        sys.exit(record(cause))
    finally:
        running.unlink(missing_ok=True)
    log.info("Host memory peaked at %.2f GB", _peak_host_bytes() / 1e9)


def _peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
