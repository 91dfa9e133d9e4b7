stage = stages["report"]


rule report:
    """Write the tables and the page."""
    input:
        results=stage.input("results"),  # every sample, plan, checkpoint and score of the run
    output:
        stage.output,
    log:
        stage.log,
    localrule: True
    conda:
        "../envs/tools.yaml"
    script:
        "../scripts/run_stage.py"
