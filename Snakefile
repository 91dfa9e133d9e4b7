# Winnow: make a Mixture-of-Experts model smaller, and show what that cost. See README.md.

# Each rule takes its values from the stage of the same name in src/winnow/stages. An output's {key} holds a
# fingerprint of all that decides it, and `stage.input(name)` is an input function whose files are ancient().

from pathlib import Path

from winnow.bundled import LOCAL_CONFIG, workflow_folder
from winnow.evaluate.servers.secrets import with_public_command
from winnow.run.workflow import lifecycle
from winnow.run.workflow.rules import stage_rules

# Winnow reads these itself, since `configfile:` makes a number of `revision: 0123456` and hides a repeated key.
config_files = [workflow_folder() / "config" / "config.yaml", Path(LOCAL_CONFIG)]
pipeline = lifecycle.start(config, workflow, config_files)
config = with_public_command(config)  # Snakemake writes it into each job's script
stages = stage_rules(pipeline, workflow)


wildcard_constraints:
    key="[^/]+",


rule all:
    input:
        stages["report"].all_outputs,


include: "workflow/rules/inspect.smk"
include: "workflow/rules/fetch.smk"
include: "workflow/rules/sample.smk"
include: "workflow/rules/observe.smk"
include: "workflow/rules/plan.smk"
include: "workflow/rules/refit.smk"
include: "workflow/rules/write.smk"
include: "workflow/rules/quantise.smk"
include: "workflow/rules/generate.smk"
include: "workflow/rules/grade.smk"
include: "workflow/rules/harness.smk"
include: "workflow/rules/fidelity.smk"
include: "workflow/rules/report.smk"


onstart:
    lifecycle.on_start(pipeline, workflow)


onsuccess:
    lifecycle.on_success(pipeline, workflow)


onerror:
    lifecycle.on_error(pipeline)
