from winnow.pipeline.job import run_job
from winnow.stages.report import report

run_job(snakemake, report)
