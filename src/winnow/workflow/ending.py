"""A run's last lines: its table, the few paths that a user opens, and what to try next."""

import shlex

from winnow.pipeline.artifact import Stage
from winnow.pipeline.graph import Pipeline
from winnow.stages.report import Report

# What a target leaves that is worth opening, by the stage that makes it.
_OPENED = {"sample_calibration": "Tokens", "plan_variant": "Plan", "write_checkpoint": "Checkpoint"}


def print_ending(pipeline: Pipeline, targets: list[Stage]) -> None:
    if Report(pipeline) in targets:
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
    for checkpoint in pipeline.jobs("write_checkpoint"):
        if checkpoint.exists():
            print(f"Checkpoint: {checkpoint.location}", flush=True)


def _next_steps(pipeline: Pipeline) -> str:
    checkpoint = shlex.quote(str(pipeline.jobs("write_checkpoint")[0].location))
    lines = ["", "To try next:", f"  winnow chat {checkpoint}", f"  winnow export {checkpoint} FOLDER"]
    if len({variant.ratio for variant in pipeline.run.variants}) == 1:
        lines.append("  a list of ratios, such as ratio=0.25,0.5, to see quality against size")
    return "\n".join(lines)
