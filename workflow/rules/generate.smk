stage = stages["generate"]


rule generate:
    """Generate one model's answers to one benchmark, or join the shards that did."""
    input:
        model=stage.input("model"),  # from the stage that wrote or fetched it
        original=stage.input("original"),  # from fetch_weights, where the model lacks something of it
        checks=stage.input("checks"),  # the token files and lm-eval's tasks, so that bad input is refused first
        shards=stage.input("shards"),  # from generate_shard, if the work is split
    output:
        stage.output,
    log:
        stage.log,
    conda:
        stage.environment
    threads: stage.threads
    resources:
        **stage.resources,
    script:
        "../scripts/run_stage.py"


stage = stages["generate_shard"]


rule generate_shard:
    """Generate a share of one model's answers to one benchmark."""
    input:
        model=stage.input("model"),  # from the stage that wrote or fetched it
        original=stage.input("original"),  # from fetch_weights, where the model lacks something of it
        checks=stage.input("checks"),  # the token files and lm-eval's tasks, so that bad input is refused first
    output:
        temp(stage.output),
    log:
        stage.log,
    conda:
        stage.environment
    threads: stage.threads
    resources:
        **stage.resources,
    script:
        "../scripts/run_stage.py"
