rule inspect:
    input:
        artifacts.path("layout", artifacts.layout),


rule describe_layout:
    output:
        artifacts.pattern("layout"),
    log:
        artifacts.log("describe_layout"),
    localrule: True
    conda:
        "../envs/tools.yaml"
    script:
        "../scripts/describe_layout.py"
