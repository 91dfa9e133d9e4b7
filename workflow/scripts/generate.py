from winnow.pipeline.job import run_job
from winnow.stages.generate import generate

run_job(snakemake, generate)
