from winnow.pipeline.job import run_job
from winnow.stages.sample import sample_heldout

run_job(snakemake, sample_heldout)
