from winnow.pipeline.job import run_job
from winnow.stages.fidelity import record_reference

run_job(snakemake, record_reference)
