rule fetch_companions:
    output:
        artifacts.pattern("companions"),
    log:
        artifacts.log("fetch_companions"),
    script:
        "../scripts/fetch_companions.py"


rule fetch_weights:
    input:
        ancient(
            needs(
                "weights",
                artifacts.path("companions", artifacts.model),
                artifacts.samples(),  # only for the order: bad data is refused before heavy work
            )
        ),
    output:
        artifacts.pattern("weights"),
    log:
        artifacts.log("fetch_weights"),
    script:
        "../scripts/fetch_weights.py"


rule fetch_rows:
    output:
        artifacts.pattern("rows"),
    log:
        artifacts.log("fetch_rows"),
    threads: workflow.cores  # one at a time: parallel jobs race on a cold `datasets` cache
    script:
        "../scripts/fetch_rows.py"
