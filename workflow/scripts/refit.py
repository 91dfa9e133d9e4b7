from winnow.pipeline.job import run_job
from winnow.stages.refit import refit

run_job(snakemake, refit)
