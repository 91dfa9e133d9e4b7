rule fidelity_reference:
    input:
        ancient(
            needs(
                "reference", artifacts.path("weights", artifacts.model), artifacts.paths("heldout", artifacts.heldout)
            )
        ),
    output:
        artifacts.pattern("reference"),
    log:
        artifacts.log("fidelity_reference"),
    conda:
        "../envs/tools.yaml"
    threads: asks.threads("fidelity")
    resources:
        **asks.of("fidelity"),
    script:
        "../scripts/fidelity_reference.py"


rule fidelity:
    input:
        ancient(
            needs(
                "fidelity",
                lambda key: artifacts.path("checkpoint", artifacts.variant(key).checkpoint),
                artifacts.paths("heldout", artifacts.heldout),
                artifacts.path("reference", artifacts.reference),
            )
        ),
    output:
        artifacts.pattern("fidelity"),
    log:
        artifacts.log("fidelity"),
    conda:
        "../envs/tools.yaml"
    threads: asks.threads("fidelity")
    resources:
        **asks.of("fidelity"),
    script:
        "../scripts/fidelity.py"
