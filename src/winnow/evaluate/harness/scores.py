"""Run one of lm-eval's tasks, groups or tags, and keep what intervals and paired tests need."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from importlib.metadata import version
from numbers import Real
from statistics import fmean
from typing import Any

import lm_eval

from winnow.errors import WinnowError
from winnow.evaluate.harness.models import LoadedModel, ServedModel
from winnow.evaluate.harness.options import TaskOptions
from winnow.evaluate.harness.tasks import Catalog

_PREFERRED = ("acc_norm", "acc")  # as in the REAP paper


def run_task(
    model: "LoadedModel | ServedModel",
    catalog: Catalog,
    name: str,
    limit: int | None,
    options: TaskOptions | None = None,
) -> dict[str, Any]:
    """Return a task's scores. A tag gives a score for each task."""
    options = options or TaskOptions()
    loaded = catalog.load(name)
    whole = loaded["groups"].get(name)
    tasks = [whole] if whole else list(loaded["tasks"].values())
    is_chat = options.chat_template and bool(model.tokenizer.chat_template)
    with model.chatting(options.thinking) if is_chat else nullcontext():
        report = lm_eval.simple_evaluate(
            model,
            tasks=tasks,
            task_manager=catalog.manager,
            limit=limit,
            bootstrap_iters=1000,
            apply_chat_template=is_chat,
            num_fewshot=options.shots,
            gen_kwargs=options.generation_kwargs,
        )
    how = {"options": options.changes, "lacks_template": options.chat_template and not is_chat}
    parts = {name: sorted(loaded["tasks"])} if whole else {task: [task] for task in loaded["tasks"]}
    if whole and not _metrics(report["results"].get(name, {})):  # a group that only lists tasks
        parts = {task: [task] for task in loaded["tasks"]}
    scores = {title: _score(report, title, members, catalog, options.metric) | how for title, members in parts.items()}
    return {"lm_eval": version("lm_eval"), "scores": scores}


def _metrics(results: dict[str, Any]) -> dict[str, float]:
    """Return the finite metrics, by `metric,filter`."""
    return {
        key: float(value)
        for key, value in results.items()
        if "," in key and "_stderr," not in key and isinstance(value, Real) and math.isfinite(value)
    }


def _score(
    report: dict[str, Any], title: str, members: list[str], catalog: Catalog, wanted: str | None
) -> dict[str, Any]:
    if not (metrics := _metrics(report["results"][title])):
        raise WinnowError(f"lm_eval_tasks: {title} gives no number. Check the metrics in its definition.")
    if not (keys := [key for key in metrics if not wanted or wanted in key.split(",")]):
        raise WinnowError(f"lm_eval_metric: {title} gives no number for '{wanted}'. It has: {'; '.join(metrics)}.")
    key = next((key for name in _PREFERRED for key in keys if key.startswith(f"{name},")), keys[0])
    metric, _, filter_name = key.partition(",")
    outcomes = list(_outcomes(report, members, metric, filter_name))
    is_mean = all(isinstance(value, Real) and 0 <= float(value) <= 1 for value in outcomes) and math.isclose(
        math.fsum(outcomes), metrics[key] * len(outcomes), abs_tol=1e-6
    )
    error = report["results"][title].get(f"{metric}_stderr,{filter_name}")
    counts = [report["n-samples"][member] for member in members]
    return {
        "metric": metric,
        "filter": filter_name,
        "chance": _chance(report, members),
        "value": metrics[key],
        "stderr": float(error) if isinstance(error, Real) and math.isfinite(error) else None,
        "outcomes": list(map(float, outcomes)) if outcomes and is_mean else None,
        "tasks": sum(count["effective"] for count in counts),
        "tasks_in_benchmark": sum(count["original"] for count in counts),
        "shots": max(report["n-shot"][member] for member in members),
        "split": next((catalog.local_splits[member] for member in members if member in catalog.local_splits), None),
        "metrics": metrics,
    }


def _chance(report: dict[str, Any], members: list[str]) -> float:
    """Return the share of the questions that a guess among their choices gets right."""
    return fmean(
        1 / len(sample["arguments"]) if report["configs"][member]["output_type"] == "multiple_choice" else 0
        for member in members
        for sample in report["samples"][member]
    )


def _outcomes(report: dict[str, Any], members: list[str], metric: str, filter_name: str) -> Iterator[Any]:
    for member in members:
        samples = (sample for sample in report["samples"][member] if sample["filter"] == filter_name)
        yield from (sample.get(metric) for sample in sorted(samples, key=lambda sample: sample["doc_id"]))
