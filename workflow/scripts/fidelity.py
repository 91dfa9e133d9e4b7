from winnow.pipeline.job import run_job
from winnow.stages.fidelity import measure_fidelity

run_job(snakemake, measure_fidelity)
