stage = stages["harness"]


rule harness:
    """Score one model on lm_eval_tasks."""
    input:
        model=stage.input("model"),  # from the stage that wrote or fetched it
        tasks=stage.input("tasks"),  # from fetch_harness_data
        original=stage.input("original"),  # from fetch_weights, where the model lacks something of it
        checks=stage.input("checks"),  # the token files and lm-eval's tasks, so that bad input is refused first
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
