from winnow.pipeline.job import run_job
from winnow.stages.fetch import fetch_weights

run_job(snakemake, fetch_weights)
