from winnow.pipeline.job import run_job
from winnow.stages.write import write

run_job(snakemake, write)
