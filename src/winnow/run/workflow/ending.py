"""A run's last lines: its table, the few paths that a user opens, and what to try next."""

import shlex
from pathlib import Path

from winnow.report.files import ENDING
from winnow.run.pipeline import Pipeline
from winnow.stages.base.stage import Stage
from winnow.store.files import read_record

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
    print("\n" + read_record(results / ENDING)["text"])
    print(f"Report: {results / 'report.html'}\nTable: {results / 'summary.csv'}")
    for checkpoint in _best_checkpoints(results):
        print(f"Checkpoint: {checkpoint}", flush=True)


def _best_checkpoints(results: Path) -> list[Path]:
    return [results / name for name in read_record(results / ENDING)["checkpoints"]]


def _next_steps(pipeline: Pipeline) -> str:
    best = _best_checkpoints(pipeline.results)
    if not (checkpoint := next((job for job in pipeline.checkpoints.values() if job.location in best), None)):
        return ""
    folder, steps = shlex.quote(str(checkpoint.location)), []
    if checkpoint.variant.stored_as.container.in_engine:
        steps.append(f"winnow chat {folder}")
    exported = shlex.quote(str(pipeline.results)) if checkpoint.needs_llama_cpp else folder  # that card has the rivals
    steps.append(f"winnow export {exported} FOLDER")
    if not pipeline.run.budgets:
        steps.append("fit_gb=GIGABYTES, to find the best mix of fewer experts and fewer bits for that size")
    return "\n  ".join(["\nTo try next:", *steps])
