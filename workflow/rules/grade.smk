rule grade:
    input:
        ancient(
            needs(
                "grades",
                lambda key: artifacts.path("answers", artifacts.evaluation(key).answers),
            )
        ),
    output:
        artifacts.pattern("grades"),
    log:
        artifacts.log("grade"),
    threads: workflow.cores  # time limits are wall-clock, so nothing else may run
    script:
        "../scripts/grade.py"
