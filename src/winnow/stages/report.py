"""report: the tables and the page."""

from winnow.pipeline.job import Job
from winnow.report.write import write_report


def report(job: Job) -> None:
    """The output marks which run the tables describe, so that going back to an earlier run writes them again."""
    write_report(job.artifacts, is_finished=True)
    job.output.touch()
