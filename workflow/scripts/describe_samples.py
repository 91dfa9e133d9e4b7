from winnow.pipeline.job import run_job
from winnow.stages.report import describe_samples

run_job(snakemake, describe_samples)
