"""report: the tables."""

import sys

from winnow.pipeline.job import Job
from winnow.report.data import write_data_tables
from winnow.report.summary import write_summary


def report(job: Job) -> None:
    """The output marks which run the tables describe, so that going back to an earlier run writes them again."""
    write_summary(job.artifacts)
    job.output.touch()


def describe_samples(job: Job) -> None:
    for warning in write_data_tables(job.artifacts):
        print(f"Warning: {warning}", file=sys.stderr)
    job.output.touch()
