stage = stages["refit"]


rule refit:
    """Fit the kept experts to the original's outputs."""
    input:
        weights=stage.input("weights"),  # from fetch_weights
        tokens=stage.input("tokens"),  # from sample_calibration
        plan=stage.input("plan"),  # from plan_variant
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
