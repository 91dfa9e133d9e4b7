# These alone use the network, so they run on the submitting host.


rule fetch_companions:
    output:
        artifacts.pattern("companions"),
    log:
        artifacts.log("fetch_companions"),
    localrule: True
    conda:
        "../envs/tools.yaml"
    script:
        "../scripts/fetch_companions.py"


rule fetch_weights:
    input:
        ancient(needs("weights", artifacts.path("companions", artifacts.model), artifacts.early_checks())),
    output:
        artifacts.pattern("weights"),
    log:
        artifacts.log("fetch_weights"),
    localrule: True
    conda:
        "../envs/tools.yaml"
    script:
        "../scripts/fetch_weights.py"


rule fetch_rows:
    output:
        artifacts.pattern("rows"),
    log:
        artifacts.log("fetch_rows"),
    localrule: True
    conda:
        "../envs/tools.yaml"
    threads: workflow.cores  # one at a time: parallel jobs race on a cold `datasets` cache
    script:
        "../scripts/fetch_rows.py"


rule fetch_compared:
    input:
        ancient(needs("compared", artifacts.early_checks())),
    output:
        artifacts.pattern("compared"),
    log:
        artifacts.log("fetch_compared"),
    localrule: True
    conda:
        "../envs/tools.yaml"
    script:
        "../scripts/fetch_compared.py"


rule fetch_harness_data:
    output:
        artifacts.pattern("harness_data"),
    log:
        artifacts.log("fetch_harness_data"),
    localrule: True
    conda:
        "../envs/tools.yaml"
    threads: workflow.cores  # one at a time: parallel jobs race on a cold `datasets` cache
    script:
        "../scripts/fetch_harness_data.py"
