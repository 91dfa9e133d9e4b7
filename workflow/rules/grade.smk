rule grade:
    input:
        ancient(needs("grades", lambda key: artifacts.path("answers", artifacts.evaluation(key).answers))),
    output:
        artifacts.pattern("grades"),
    log:
        artifacts.log("grade"),
    conda:
        "../envs/tools.yaml"
    threads: asks.threads("grade")
    resources:
        **asks.of("grade"),
    script:
        "../scripts/grade.py"
