from winnow.pipeline.job import run_job
from winnow.stages.plan import plan

run_job(snakemake, plan)
