rule refit:
    input:
        ancient(
            needs(
                "refit",
                artifacts.path("weights", artifacts.model),
                artifacts.paths("tokens", artifacts.tokens),
                lambda key: artifacts.path("plan", artifacts.variant(key).plan),
            )
        ),
    output:
        artifacts.pattern("refit"),
    log:
        artifacts.log("refit"),
    priority: 1
    threads: workflow.cores
    script:
        "../scripts/refit.py"
