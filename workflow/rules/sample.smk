rule sample:
    input:
        artifacts.samples(),
        artifacts.path("described", artifacts.described),


rule sample_calibration:
    input:
        ancient(
            needs(
                "tokens",
                artifacts.path("companions", artifacts.model),
                lambda key: artifacts.fetched_rows(artifacts.tokens[key]),
            )
        ),
    output:
        artifacts.pattern("tokens"),
    log:
        artifacts.log("sample_calibration"),
    conda:
        "../envs/tools.yaml"
    threads: asks.threads("sample")
    resources:
        **asks.of("sample"),
    script:
        "../scripts/sample_calibration.py"


rule sample_heldout:
    input:
        ancient(
            needs(
                "heldout",
                artifacts.path("companions", artifacts.model),
                artifacts.paths("tokens", artifacts.tokens),
                lambda key: artifacts.fetched_rows(artifacts.heldout[key]),
            )
        ),
    output:
        artifacts.pattern("heldout"),
    log:
        artifacts.log("sample_heldout"),
    conda:
        "../envs/tools.yaml"
    resources:
        **asks.of("other"),
    script:
        "../scripts/sample_heldout.py"


rule describe_samples:
    input:
        ancient(needs("described", artifacts.samples())),
    output:
        artifacts.pattern("described"),
    log:
        artifacts.log("describe_samples"),
    priority: 2
    localrule: True
    conda:
        "../envs/tools.yaml"
    script:
        "../scripts/describe_samples.py"
