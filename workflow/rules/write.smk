rule write:
    """Stop after writing the checkpoints."""
    input:
        stages["write_checkpoint"].wanted_outputs,
        stages["quantise"].all_outputs,
        stages["quantise_gguf"].all_outputs,
        stages["round_gguf"].all_outputs,


stage = stages["write_checkpoint"]


rule write_checkpoint:
    """Write and verify one smaller checkpoint."""
    input:
        weights=stage.input("weights"),  # from fetch_weights
        steps=stage.input("steps"),  # from plan_variant, and from refit for a +refit method
    output:
        stage.output,
    log:
        stage.log,
    wildcard_constraints:
        key=stage.key_pattern,
    priority: 1
    conda:
        "../envs/tools.yaml"
    threads: stage.threads
    resources:
        **stage.resources,
    script:
        "../scripts/run_stage.py"
