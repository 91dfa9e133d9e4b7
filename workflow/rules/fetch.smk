# Only these rules use the network, so they run on the submitting host.


stage = stages["fetch_companions"]


rule fetch_companions:
    """Download the original's tokenizer and its other files without weights."""
    output:
        stage.output,
    log:
        stage.log,
    localrule: True
    conda:
        "../envs/tools.yaml"
    script:
        "../scripts/run_stage.py"


stage = stages["fetch_weights"]


rule fetch_weights:
    """Download the original's weights."""
    input:
        companions=stage.input("companions"),  # from fetch_companions
        checks=stage.input("checks"),  # the token files and lm-eval's tasks, so that bad input is refused first
    output:
        stage.output,
    log:
        stage.log,
    localrule: True
    conda:
        "../envs/tools.yaml"
    script:
        "../scripts/run_stage.py"


stage = stages["fetch_rows"]


rule fetch_rows:
    """Download a Hub source's rows."""
    output:
        stage.output,
    log:
        stage.log,
    localrule: True
    conda:
        "../envs/tools.yaml"
    threads: workflow.cores  # one at a time: parallel jobs race on a cold `datasets` cache
    script:
        "../scripts/run_stage.py"


stage = stages["fetch_compared"]


rule fetch_compared:
    """Download one of the models in `compare`."""
    input:
        checks=stage.input("checks"),  # the token files and lm-eval's tasks, so that bad input is refused first
    output:
        stage.output,
    log:
        stage.log,
    localrule: True
    conda:
        "../envs/tools.yaml"
    script:
        "../scripts/run_stage.py"


stage = stages["fetch_gguf"]


rule fetch_gguf:
    """Download a GGUF file in `compare`, and compare its tokens with the original's."""
    input:
        tokenizer=stage.input("tokenizer"),  # from fetch_companions
        checks=stage.input("checks"),  # the token files and lm-eval's tasks, so that bad input is refused first
    output:
        stage.output,
    log:
        stage.log,
    localrule: True
    conda:
        "../envs/tools.yaml"
    script:
        "../scripts/run_stage.py"


stage = stages["fetch_harness_data"]


rule fetch_harness_data:
    """Check lm_eval_tasks, and download their rows."""
    output:
        stage.output,
    log:
        stage.log,
    localrule: True
    conda:
        "../envs/tools.yaml"
    threads: workflow.cores  # one at a time: parallel jobs race on a cold `datasets` cache
    script:
        "../scripts/run_stage.py"
