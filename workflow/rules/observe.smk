rule observe:
    input:
        artifacts.path("manifest", artifacts.manifest),


rule observe_sources:
    input:
        ancient(
            needs(
                "manifest", shards_or("observed", artifacts.path("weights", artifacts.model), artifacts.early_checks())
            )
        ),
    output:
        artifacts.pattern("manifest"),
    log:
        artifacts.log("observe_sources"),
    priority: 1
    conda:
        "../envs/tools.yaml"
    threads: asks.threads("observe")
    resources:
        **asks.of("observe"),
    script:
        "../scripts/observe_sources.py"


rule observe_shard:
    input:
        ancient(needs("observed", artifacts.path("weights", artifacts.model), artifacts.early_checks())),
    output:
        temp(artifacts.pattern("observed")),
    log:
        artifacts.log("observe_shard"),
    priority: 1
    conda:
        "../envs/tools.yaml"
    threads: asks.threads("observe")
    resources:
        **asks.of("observe"),
    script:
        "../scripts/observe_shard.py"
