rule observe:
    """Stop after observing the experts."""
    input:
        stages["observe_sources"].all_outputs,


stage = stages["observe_sources"]


rule observe_sources:
    """Record the experts' statistics on each source, or join the shards that did."""
    input:
        weights=stage.input("weights"),  # from fetch_weights
        tokens=stage.input("tokens"),  # from sample_calibration
        checks=stage.input("checks"),  # the token files and lm-eval's tasks, so that bad input is refused first
        shards=stage.input("shards"),  # from observe_shard, if the work is split
    output:
        stage.output,
    log:
        stage.log,
    priority: 1
    conda:
        "../envs/tools.yaml"
    threads: stage.threads
    resources:
        **stage.resources,
    script:
        "../scripts/run_stage.py"


stage = stages["observe_shard"]


rule observe_shard:
    """Record the experts' statistics on a share of each source."""
    input:
        weights=stage.input("weights"),  # from fetch_weights
        tokens=stage.input("tokens"),  # from sample_calibration
        checks=stage.input("checks"),  # the token files and lm-eval's tasks, so that bad input is refused first
    output:
        temp(stage.output),
    log:
        stage.log,
    priority: 1
    conda:
        "../envs/tools.yaml"
    threads: stage.threads
    resources:
        **stage.resources,
    script:
        "../scripts/run_stage.py"
