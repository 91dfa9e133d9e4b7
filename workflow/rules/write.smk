rule write:
    input:
        [artifacts.path("checkpoint", variant.checkpoint) for variant in artifacts.variants],


rule write_checkpoint:
    input:
        ancient(artifacts.path("weights", artifacts.model)),
        ancient(lambda w: winnow.plan_and_refit(artifacts, w.key)),
    output:
        artifacts.pattern("checkpoint"),
    log:
        artifacts.log("write_checkpoint"),
    priority: 1
    script:
        "../scripts/write_checkpoint.py"
