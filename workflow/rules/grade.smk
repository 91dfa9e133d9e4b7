stage = stages["grade"]


rule grade:
    """Run the answers against the benchmark's tests, in the sandbox."""
    input:
        answers=stage.input("answers"),  # from generate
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
