rule fidelity_reference:
    input:
        ancient(artifacts.path("weights", artifacts.model)),
        ancient([artifacts.path("heldout", key) for key in artifacts.heldout]),
    output:
        artifacts.pattern("reference"),
    log:
        artifacts.log("fidelity_reference"),
    threads: workflow.cores
    script:
        "../scripts/fidelity_reference.py"


rule fidelity:
    input:
        ancient(lambda w: artifacts.path("checkpoint", artifacts.variant(w.key).checkpoint)),
        ancient(artifacts.path("reference", artifacts.reference)),
    output:
        artifacts.pattern("fidelity"),
    log:
        artifacts.log("fidelity"),
    threads: workflow.cores
    script:
        "../scripts/fidelity.py"
