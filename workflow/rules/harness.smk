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
    threads: workflow.cores
    script:
        "../scripts/harness.py"
