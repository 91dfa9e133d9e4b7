# Winnow: make a Mixture-of-Experts model smaller, and show what that cost. See README.md.

from functools import partial
from pathlib import Path

from winnow import snakefile as winnow
from winnow.bundled import LOCAL_CONFIG, workflow_folder
from winnow.pipeline.resources import JobRequests


configfile: workflow_folder() / "config" / "config.yaml"


if Path(LOCAL_CONFIG).exists():

    configfile: LOCAL_CONFIG


artifacts = winnow.start(config, workflow)
needs = partial(winnow.needs, artifacts, workflow)
shards_or = partial(winnow.shards_or, artifacts)
asks = JobRequests(artifacts, workflow)


wildcard_constraints:
    key="[^/]+",


rule all:
    input:
        artifacts.path("report", artifacts.report),


include: "workflow/rules/inspect.smk"
include: "workflow/rules/fetch.smk"
include: "workflow/rules/sample.smk"
include: "workflow/rules/observe.smk"
include: "workflow/rules/plan.smk"
include: "workflow/rules/refit.smk"
include: "workflow/rules/write.smk"
include: "workflow/rules/generate.smk"
include: "workflow/rules/grade.smk"
include: "workflow/rules/harness.smk"
include: "workflow/rules/fidelity.smk"
include: "workflow/rules/report.smk"


onstart:
    winnow.begin(artifacts)


onsuccess:
    winnow.print_summary(artifacts)


onerror:
    winnow.explain_failure(artifacts)
