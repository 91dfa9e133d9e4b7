# Every rule runs this script. It finds the stage in src/winnow/stages that makes the job's output.
from winnow.run.jobs.process import run_job

run_job(snakemake)
