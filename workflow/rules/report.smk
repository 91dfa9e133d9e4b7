rule report:
    input:
        ancient(artifacts.report_inputs()),
    output:
        artifacts.pattern("report"),
    log:
        artifacts.log("report"),
    localrule: True
    conda:
        "../envs/tools.yaml"
    script:
        "../scripts/report.py"
