rule plan:
    input:
        [artifacts.path("plan", variant.plan) for variant in artifacts.variants],


rule plan_variant:
    input:
        ancient(
            needs("plan", artifacts.path("weights", artifacts.model), artifacts.path("manifest", artifacts.manifest))
        ),
    output:
        artifacts.pattern("plan"),
    log:
        artifacts.log("plan_variant"),
    priority: 1
    conda:
        "../envs/tools.yaml"
    threads: asks.threads("plan")
    resources:
        **asks.of("plan"),
    script:
        "../scripts/plan_variant.py"
