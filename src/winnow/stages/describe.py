"""describe: the tables of what was sampled."""

import sys

from winnow.pipeline.job import Job
from winnow.report.data import write_data_tables


def describe_samples(job: Job) -> None:
    for warning in write_data_tables(job.artifacts):
        print(f"Warning: {warning}", file=sys.stderr)
    job.output.touch()
