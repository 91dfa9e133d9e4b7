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
                lambda key: winnow.fetched_rows(artifacts, artifacts.tokens[key]),
            )
        ),
    output:
        artifacts.pattern("tokens"),
    log:
        artifacts.log("sample_calibration"),
    threads: max(1, workflow.cores // len(artifacts.tokens))
    script:
        "../scripts/sample_calibration.py"


rule sample_heldout:
    input:
        ancient(
            needs(
                "heldout",
                artifacts.path("companions", artifacts.model),
                artifacts.paths("tokens", artifacts.tokens),
                lambda key: winnow.fetched_rows(artifacts, artifacts.heldout[key]),
            )
        ),
    output:
        artifacts.pattern("heldout"),
    log:
        artifacts.log("sample_heldout"),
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
    script:
        "../scripts/describe_samples.py"
