from winnow.pipeline.job import run_job
from winnow.stages.observe import observe_sources

run_job(snakemake, observe_sources)
