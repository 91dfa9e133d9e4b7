rule harness:
    input:
        ancient(
            needs(
                "harnessed",
                lambda key: winnow.weights_of(artifacts, artifacts.harness(key).subject),
                artifacts.early_checks(),
            )
        ),
    output:
        artifacts.pattern("harnessed"),
    log:
        artifacts.log("harness"),
    conda:
        "../envs/tools.yaml"
    threads: asks.threads("harness")
    resources:
        **asks.of("harness"),
    script:
        "../scripts/harness.py"
