rule sample:
    input:
        winnow.samples(artifacts),


rule sample_calibration:
    input:
        ancient(artifacts.path("companions", artifacts.model)),
        ancient(lambda w: winnow.fetched_rows(artifacts, artifacts.tokens[w.key])),
    output:
        artifacts.pattern("tokens"),
    log:
        artifacts.log("sample_calibration"),
    script:
        "../scripts/sample_calibration.py"


rule sample_heldout:
    input:
        ancient(artifacts.path("companions", artifacts.model)),
        ancient([artifacts.path("tokens", key) for key in artifacts.tokens]),
        ancient(lambda w: winnow.fetched_rows(artifacts, artifacts.heldout[w.key])),
    output:
        artifacts.pattern("heldout"),
    log:
        artifacts.log("sample_heldout"),
    script:
        "../scripts/sample_heldout.py"
