stage = stages["harness"]


rule harness:
    """Score one model on lm_eval_tasks."""
    input:
        model=stage.input("model"),  # from fetch_weights, write_checkpoint or fetch_compared
        checks=stage.input("checks"),  # the token files and lm-eval's tasks, so that bad input is refused first
    output:
        stage.output,
    log:
        stage.log,
    conda:
        "../envs/tools.yaml"
    threads: stage.threads
    resources:
        **stage.resources,
    script:
        "../scripts/run_stage.py"
