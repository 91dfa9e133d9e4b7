"""A run's last lines: its table, the few paths that a user opens, and what to try next."""

import shlex

from winnow.run.pipeline import Pipeline
from winnow.stages.base.stage import Stage

# What a target leaves that is worth opening, by the stage that makes it.
_OPENED = {
    "sample_calibration": "Tokens",
    "plan_variant": "Plan",
}
_OPENED |= dict.fromkeys(("write_checkpoint", "quantise", "quantise_gguf", "round_gguf"), "Checkpoint")


def print_ending(pipeline: Pipeline, targets: list[Stage]) -> None:
    if pipeline.report in targets:
        print_report(pipeline)
        print(_next_steps(pipeline), flush=True)
        return
    for target in targets:
        if target.name in _OPENED:
            print(f"{_OPENED[target.name]}: {target.location}", flush=True)
        elif target.name == "describe_samples":
            print(f"What was drawn: {pipeline.results / 'data.md'}", flush=True)


def print_report(pipeline: Pipeline) -> None:
    results = pipeline.results
    print("\n" + (results / "summary.md").read_text(encoding="utf-8"))
    print(f"Report: {results / 'report.html'}\nTable: {results / 'summary.csv'}")
    for checkpoint in pipeline.checkpoints.values():
        if checkpoint.exists():
            print(f"Checkpoint: {checkpoint.location}", flush=True)


def _next_steps(pipeline: Pipeline) -> str:
    if pipeline.settings.fit_gb:  # the recommendation says what to do
        return ""
    checkpoint = next(iter(pipeline.checkpoints.values()))
    can_chat = checkpoint.variant.stored_as.container.in_engine
    commands = ["chat {}", "export {} FOLDER"] if can_chat else ["export {} FOLDER"]
    lines = [
        "",
        "To try next:",
        *(f"  winnow {line.format(shlex.quote(str(checkpoint.location)))}" for line in commands),
    ]
    return "\n".join([*lines, "  fit_gb=GIGABYTES, to find the best mix of fewer experts and fewer bits for that size"])
