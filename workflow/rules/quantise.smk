stage = stages["sensitivity"]


rule sensitivity:
    """Measure what an error in each of the original's matrices costs."""
    input:
        weights=stage.input("weights"),  # from fetch_weights
        tokens=stage.input("tokens"),  # from sample_calibration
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


stage = stages["quantise"]


rule quantise:
    """Write one variant as compressed-tensors, or for MLX."""
    input:
        weights=stage.input("weights"),  # from fetch_weights
        steps=stage.input("steps"),  # from plan_variant, and from refit, if experts are removed
        tokens=stage.input("tokens"),  # from sample_calibration
        sensitivity=stage.input("sensitivity"),  # from sensitivity, if it fills a budget
    output:
        stage.output,
    log:
        stage.log,
    wildcard_constraints:
        key=stage.key_pattern,
    conda:
        "../envs/tools.yaml"
    threads: stage.threads
    resources:
        **stage.resources,
    script:
        "../scripts/run_stage.py"


stage = stages["convert_gguf"]


rule convert_gguf:
    """Convert one variant to GGUF in 16 bits."""
    input:
        weights=stage.input("weights"),  # from fetch_weights
        checkpoint=stage.input("checkpoint"),  # from write_checkpoint, if experts are removed
    output:
        stage.output,
    log:
        stage.log,
    conda:
        "../envs/llama-cpp.yaml"
    threads: stage.threads
    resources:
        **stage.resources,
    script:
        "../scripts/run_stage.py"


stage = stages["importance"]


rule importance:
    """Measure one variant's importance matrix."""
    input:
        weights=stage.input("weights"),  # from fetch_weights
        checkpoint=stage.input("checkpoint"),  # from write_checkpoint, if experts are removed
        tokens=stage.input("tokens"),  # from sample_calibration
    output:
        stage.output,
    log:
        stage.log,
    conda:
        "../envs/llama-cpp.yaml"
    threads: stage.threads
    resources:
        **stage.resources,
    script:
        "../scripts/run_stage.py"


stage = stages["quantise_gguf"]


rule quantise_gguf:
    """Write one variant as llama-quantize does."""
    input:
        weights=stage.input("weights"),  # from fetch_weights
        checkpoint=stage.input("checkpoint"),  # from write_checkpoint, if experts are removed
        converted=stage.input("converted"),  # from convert_gguf
        importance=stage.input("importance"),  # from importance, if the type uses one
    output:
        stage.output,
    log:
        stage.log,
    wildcard_constraints:
        key=stage.key_pattern,
    conda:
        "../envs/llama-cpp.yaml"
    threads: stage.threads
    resources:
        **stage.resources,
    script:
        "../scripts/run_stage.py"


stage = stages["round_gguf"]


rule round_gguf:
    """Write one variant as a GGUF file with Winnow's types and rounding."""
    input:
        weights=stage.input("weights"),  # from fetch_weights
        steps=stage.input("steps"),  # from plan_variant, and from refit, if experts are removed
        sensitivity=stage.input("sensitivity"),  # from sensitivity
        tokens=stage.input("tokens"),  # from sample_calibration
    output:
        stage.output,
    log:
        stage.log,
    wildcard_constraints:
        key=stage.key_pattern,
    conda:
        "../envs/llama-cpp.yaml"
    threads: stage.threads
    resources:
        **stage.resources,
    script:
        "../scripts/run_stage.py"
