from winnow.pipeline.job import run_job
from winnow.stages.grade import grade

run_job(snakemake, grade)
