rule generate:
    input:
        ancient(
            needs(
                "answers",
                shards_or(
                    "answered",
                    lambda key: winnow.weights_of(artifacts, artifacts.evaluation(key).subject),
                    artifacts.early_checks(),
                ),
            )
        ),
    output:
        artifacts.pattern("answers"),
    log:
        artifacts.log("generate"),
    conda:
        "../envs/tools.yaml"
    threads: asks.threads("generate")
    resources:
        **asks.of("generate"),
    script:
        "../scripts/generate.py"


rule generate_shard:
    input:
        ancient(
            needs(
                "answered",
                lambda key: winnow.weights_of(artifacts, artifacts.evaluation(key).subject),
                artifacts.early_checks(),
            )
        ),
    output:
        temp(artifacts.pattern("answered")),
    log:
        artifacts.log("generate_shard"),
    conda:
        "../envs/tools.yaml"
    threads: asks.threads("generate")
    resources:
        **asks.of("generate"),
    script:
        "../scripts/generate_shard.py"
