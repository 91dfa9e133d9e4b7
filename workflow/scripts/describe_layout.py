from winnow.pipeline.job import run_job
from winnow.stages.inspect import inspect

run_job(snakemake, inspect)
