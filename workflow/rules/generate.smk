rule generate:
    input:
        ancient(lambda w: winnow.evaluated_model(artifacts, w.key)),
        ancient(winnow.after_sampling(artifacts, "answers")),
    output:
        artifacts.pattern("answers"),
    log:
        artifacts.log("generate"),
    threads: workflow.cores
    script:
        "../scripts/generate.py"
