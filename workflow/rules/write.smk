rule write:
    input:
        [artifacts.path("checkpoint", variant.checkpoint) for variant in artifacts.variants],


rule write_checkpoint:
    input:
        ancient(
            needs(
                "checkpoint",
                artifacts.path("weights", artifacts.model),
                lambda key: artifacts.path("plan", artifacts.variant(key).plan),
                lambda key: artifacts.paths("refit", [artifacts.variant(key).refit]),
            )
        ),
    output:
        artifacts.pattern("checkpoint"),
    log:
        artifacts.log("write_checkpoint"),
    priority: 1
    conda:
        "../envs/tools.yaml"
    resources:
        **asks.of("write"),
    script:
        "../scripts/write_checkpoint.py"
