"""Show a line for each job in the place of Snakemake's scheduling messages, which stay in its log file."""

import logging
import os
import time
from pathlib import Path
from typing import Any

from snakemake.logging import logger
from tqdm import tqdm

from winnow.bundled import workflow_folder
from winnow.progress import tell
from winnow.run.jobs.process import QUIET_VARIABLE
from winnow.run.pipeline import Pipeline
from winnow.run.workflow.ending import print_ending
from winnow.run.workflow.rules import is_on_cluster, target_jobs

_SCHEDULING_EVENTS = {"workflow_started", "resources_info", "job_started", "progress", "shellcmd"}
_SCHEDULING_MESSAGES = (
    *("Assuming unrestricted shared filesystem", "Building DAG", "Using shell", "Conda environments: ignored"),
    *("Select jobs to execute", "Removing temporary output", "Complete log(s)", "Elapsed time"),
    *("Job failed, going on", "Removing output files of failed job", "Exiting because a job execution failed"),
    *("Shutting down, this might take", "Will exit after finishing"),
)


def shorten_output(pipeline: Pipeline, workflow: Any) -> None:
    """Filter what Snakemake prints, unless the user wants it all or Winnow is a part of a larger workflow."""
    os.environ.pop(QUIET_VARIABLE, None)
    is_whole_workflow = Path(workflow.main_snakefile).resolve() == (workflow_folder() / "Snakefile").resolve()
    if is_whole_workflow and not workflow.output_settings.verbose:
        for handler in logger.handlers:
            if handler.name == "DefaultStreamHandler":
                handler.filters.insert(0, _JobLines(pipeline, workflow))  # ahead of the filter for --quiet
                os.environ[QUIET_VARIABLE] = "1"


class _JobLines(logging.Filter):
    """Lets through every message that it does not know to be routine, so that no error is lost."""

    def __init__(self, pipeline: Pipeline, workflow: Any) -> None:
        super().__init__()
        self._pipeline, self._workflow = pipeline, workflow
        self._started: dict[int, tuple[str, float]] = {}  # by Snakemake's id of a job, its title and start
        self._finished = 0

    def filter(self, record: logging.LogRecord) -> bool:
        event, message, details = getattr(record, "event", None), str(record.msg), vars(record)
        if event in _SCHEDULING_EVENTS or message.startswith(_SCHEDULING_MESSAGES):
            return False
        if self._workflow.output_settings.dryrun:
            return True
        if message.startswith("Nothing to be done"):  # Snakemake then calls no handler
            tell(message)
            print_ending(self._pipeline, target_jobs(self._pipeline, self._workflow))
        elif event == "job_info":
            self._begin(details["jobid"], details["wildcards"].get("key"), details["rule_name"])
        elif event == "job_finished":
            self._end(details["job_id"], has_failed=False)
        elif event == "job_error":
            self._end(details["jobid"], has_failed=True)
            return is_on_cluster(self._workflow)  # there it names the scheduler's log
        else:  # the run's last lines give the cause of a failed job
            return event != "run_info" and not ("CalledProcessError" in message and "run_stage.py" in message)
        return False

    def _begin(self, job_id: int, key: str | None, rule: str) -> None:
        for job in self._pipeline.jobs(rule):
            if job.key == key:
                self._started[job_id] = (f"{rule:<18} {job.title}", time.monotonic())

    def _end(self, job_id: int, has_failed: bool) -> None:
        if job_id not in self._started:  # a target rule, which does no work
            return
        title, started = self._started.pop(job_id)
        dag = self._workflow.dag
        total = len({job for job in (*dag.needrun_jobs(), *dag.finished_jobs) if job.output})
        self._finished += not has_failed
        count = "failed" if has_failed else f"{self._finished}/{total}"
        if not any(level.name == "ALL" for level in self._workflow.output_settings.quiet or ()):
            tell(f"{count:>7} {tqdm.format_interval(time.monotonic() - started):>8}  {title}")
