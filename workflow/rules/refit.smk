rule refit:
    input:
        ancient(artifacts.path("weights", artifacts.model)),
        ancient([artifacts.path("tokens", key) for key in artifacts.tokens]),
        ancient(lambda w: artifacts.path("plan", artifacts.variant(w.key).plan)),
    output:
        artifacts.pattern("refit"),
    log:
        artifacts.log("refit"),
    priority: 1
    threads: workflow.cores
    script:
        "../scripts/refit.py"
