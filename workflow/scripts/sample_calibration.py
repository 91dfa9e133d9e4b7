from winnow.pipeline.job import run_job
from winnow.stages.sample import sample_calibration

run_job(snakemake, sample_calibration)
