rule generate:
    input:
        ancient(
            needs(
                "answers",
                lambda key: winnow.evaluated_model(artifacts, key),
                artifacts.samples(),  # only for the order: bad data is refused before heavy work
            )
        ),
    output:
        artifacts.pattern("answers"),
    log:
        artifacts.log("generate"),
    threads: workflow.cores
    script:
        "../scripts/generate.py"
