"""report: the tables."""

from winnow.pipeline.job import Job
from winnow.report.summary import write_summary


def report(job: Job) -> None:
    """The output marks which run the tables describe, so that going back to an earlier run writes them again."""
    write_summary(job.artifacts)
    job.output.touch()
