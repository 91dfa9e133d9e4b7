rule plan:
    """Stop after deciding which experts stay."""
    input:
        stages["plan_variant"].all_outputs,


stage = stages["plan_variant"]


rule plan_variant:
    """Decide which experts stay or merge, for one method and ratio."""
    input:
        weights=stage.input("weights"),  # from fetch_weights
        statistics=stage.input("statistics"),  # from observe_sources
        tokens=stage.input("tokens"),  # from sample_calibration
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
