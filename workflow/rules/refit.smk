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
    conda:
        "../envs/tools.yaml"
    threads: asks.threads("refit")
    resources:
        **asks.of("refit"),
    script:
        "../scripts/refit.py"
