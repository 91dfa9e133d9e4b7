rule inspect:
    """Stop after showing the model and what each stage needs."""
    input:
        stages["describe_layout"].all_outputs,


stage = stages["describe_layout"]


rule describe_layout:
    """Show the model's experts, what each ratio leaves, and the memory and disk per stage."""
    output:
        stage.output,
    log:
        stage.log,
    localrule: True
    conda:
        "../envs/tools.yaml"
    script:
        "../scripts/run_stage.py"
