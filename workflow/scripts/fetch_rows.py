from winnow.pipeline.job import run_job
from winnow.stages.fetch import fetch_rows

run_job(snakemake, fetch_rows)
