stage = stages["fidelity_reference"]


rule fidelity_reference:
    """Run the original on the held-out tokens."""
    input:
        weights=stage.input("weights"),  # from fetch_weights
        heldout=stage.input("heldout"),  # from sample_heldout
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


stage = stages["fidelity"]


rule fidelity:
    """Measure one model's divergence from the original."""
    input:
        model=stage.input("model"),  # from the stage that wrote or fetched it
        original=stage.input("original"),  # from fetch_weights, where the model lacks something of it
        heldout=stage.input("heldout"),  # from sample_heldout
        reference=stage.input("reference"),  # from fidelity_reference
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
