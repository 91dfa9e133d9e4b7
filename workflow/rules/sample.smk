rule sample:
    input:
        artifacts.samples(),


rule sample_calibration:
    input:
        ancient(
            needs(
                "tokens",
                artifacts.path("companions", artifacts.model),
                lambda key: winnow.fetched_rows(artifacts, artifacts.tokens[key]),
            )
        ),
    output:
        artifacts.pattern("tokens"),
    log:
        artifacts.log("sample_calibration"),
    script:
        "../scripts/sample_calibration.py"


rule sample_heldout:
    input:
        ancient(
            needs(
                "heldout",
                artifacts.path("companions", artifacts.model),
                artifacts.paths("tokens", artifacts.tokens),
                lambda key: winnow.fetched_rows(artifacts, artifacts.heldout[key]),
            )
        ),
    output:
        artifacts.pattern("heldout"),
    log:
        artifacts.log("sample_heldout"),
    script:
        "../scripts/sample_heldout.py"
