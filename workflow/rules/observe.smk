rule observe:
    input:
        artifacts.path("manifest", artifacts.manifest),


rule observe_sources:
    input:
        ancient(artifacts.path("weights", artifacts.model)),
        ancient([artifacts.path("tokens", key) for key in artifacts.tokens]),
        ancient(winnow.after_sampling(artifacts, "manifest")),
    output:
        artifacts.pattern("manifest"),
    log:
        artifacts.log("observe_sources"),
    priority: 1
    threads: workflow.cores
    script:
        "../scripts/observe_sources.py"
