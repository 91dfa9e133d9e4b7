rule inspect:
    input:
        artifacts.path("layout", artifacts.layout),


rule describe_layout:
    output:
        artifacts.pattern("layout"),
    log:
        artifacts.log("describe_layout"),
    script:
        "../scripts/describe_layout.py"
