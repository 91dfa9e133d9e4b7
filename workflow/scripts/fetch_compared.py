from winnow.pipeline.job import run_job

run_job(snakemake, "winnow.stages.fetch:fetch_compared")
