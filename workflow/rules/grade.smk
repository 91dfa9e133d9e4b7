rule grade:
    input:
        ancient(lambda w: artifacts.path("answers", artifacts.evaluation(w.key).answers)),
    output:
        artifacts.pattern("grades"),
    log:
        artifacts.log("grade"),
    threads: workflow.cores  # time limits are wall-clock, so nothing else may run
    script:
        "../scripts/grade.py"
