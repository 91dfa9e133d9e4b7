from winnow.pipeline.job import run_job

run_job(snakemake, "winnow.stages.observe:observe_shard")
