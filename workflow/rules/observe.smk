rule observe:
    input:
        artifacts.path("manifest", artifacts.manifest),


rule observe_sources:
    input:
        ancient(
            needs(
                "manifest",
                artifacts.path("weights", artifacts.model),
                artifacts.early_checks(),
            )
        ),
    output:
        artifacts.pattern("manifest"),
    log:
        artifacts.log("observe_sources"),
    priority: 1
    threads: workflow.cores
    script:
        "../scripts/observe_sources.py"
