rule report:
    input:
        ancient(artifacts.report_inputs()),
    output:
        artifacts.pattern("report"),
    log:
        artifacts.log("report"),
    script:
        "../scripts/report.py"
