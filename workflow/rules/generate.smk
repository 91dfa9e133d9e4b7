rule generate:
    input:
        ancient(
            needs(
                "answers",
                lambda key: winnow.weights_of(artifacts, artifacts.evaluation(key).subject),
                artifacts.early_checks(),
            )
        ),
    output:
        artifacts.pattern("answers"),
    log:
        artifacts.log("generate"),
    threads: workflow.cores
    script:
        "../scripts/generate.py"
