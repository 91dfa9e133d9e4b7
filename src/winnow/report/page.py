"""Lay out `report.html`: one file, with no script and nothing to download."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby

import jinja2
import numpy as np
from markupsafe import Markup
from safetensors import safe_open

from winnow.evaluate.subjects import Variant
from winnow.prune.checkpoint.plan import Plan
from winnow.report import figures, findings
from winnow.report.advice import SERVE, all_advice
from winnow.report.files import RunFiles
from winnow.report.model_results import ModelResult, all_columns
from winnow.report.statistics import Score
from winnow.report.tables import Row, shown_columns

_SHOWN_CHARACTERS = 6000  # of an answer; half from its start and half from its end


def page_text(
    files: RunFiles,
    rows: list[Row],
    model_results: list[ModelResult],
    plans: list[tuple[Variant, Plan]],
    remarks: list[str],
    provenance: list[Row],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("winnow.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"columns": shown_columns, "abridged": _abridged, "prose": _prose}
    quality: dict[str, Callable[[ModelResult], Score | None]] = {}
    by_source = {}
    if any(result.answer_kl for result in model_results):
        quality[f"{figures.LOGARITHMIC} (lower is better)"] = partial(_divergence, None)
        by_source = {name: partial(_divergence, label) for label, name in files.heldout_names.items()}
    if any(result.fidelity and result.fidelity.tool_calls for result in model_results):
        quality["tool calls reproduced"] = _tool_calls
    for column in all_columns(model_results):
        quality[column + (" (partial)" if files.settings.limit else "")] = partial(_score, column)
    return environment.get_template("page.html").render(
        model=files.model.name,
        dataset=", ".join(files.calibration_names.values()),
        advice=all_advice(files, model_results),
        findings=findings,
        model_results=model_results,
        by_source=findings.by_source(files, model_results),
        plain_text=findings.plain_text(files, model_results),
        overview=findings.overview(rows, model_results),
        legends=findings.legends(files, model_results),
        checkpoints=[(result.subject.label, result.checkpoint) for result in model_results],
        quality=figures.against_size(model_results, quality) if quality else None,
        divergence=figures.against_size(model_results, by_source, figures.LOGARITHMIC) if by_source else None,
        plans=[variant.label for variant, _ in plans],
        usage=list(_usage(files, [plan for _, plan in plans])),
        losses=[loss for result in model_results[1:] for loss in _losses(model_results[0], result)],
        remarks=remarks,
        provenance=provenance,
    )


def _score(column: str, result: ModelResult) -> Score | None:
    return result.measured.get(column)


def _divergence(source: str | None, result: ModelResult) -> Score | None:
    divergence = result.by_source.get(source) if source else result.fidelity
    kl = divergence.answer_kl if divergence else None
    return kl if kl and kl.value > 0 else None  # for a log axis


def _tool_calls(result: ModelResult) -> Score | None:
    if result.subject.method == "baseline":
        return Score(1)
    return result.fidelity.tool_calls if result.fidelity else None


def _usage(files: RunFiles, plans: list[Plan]) -> Iterator[tuple[str, str]]:
    """Yield each calibration source's name and its figure."""
    if not plans:
        return
    layout = files.model.layout
    layers, experts = layout.moe_layers, np.arange(layout.experts)
    counts = {}
    if all(path.exists() for path in files.statistics.values()):
        for source, path in files.statistics.items():
            with safe_open(path, "numpy") as file:
                routed = [file.get_tensor(f"statistics.{layer}.count") for layer in layers]
            counts[files.calibration_names[source]] = np.stack(routed)
    else:  # they were deleted to save space
        counts["All sources"] = np.array([plans[0].layers[layer].routed for layer in layers])
    removed = [np.array([~np.isin(experts, plan.layers[layer].keep) for layer in layers]) for plan in plans]
    for place, (source, tokens) in enumerate(counts.items()):
        marks = {f"removed-{number}-{place}": mask for number, mask in enumerate(removed)}
        yield source, figures.expert_usage(tokens, layers, marks)


def _losses(original: ModelResult, other: ModelResult) -> Iterator[tuple[str, str, list[tuple[Row, Row]]]]:
    """Yield, per benchmark and lost task, an answer of the original that passed and one that did not."""
    for benchmark, answers in other.answers.items():
        if benchmark not in other.changes:
            continue
        pairs = []
        both = zip(original.answers[benchmark], answers, strict=True)
        for _, task in groupby(both, lambda pair: pair[0]["task_id"]):
            before, after = zip(*task, strict=True)
            for tests in ("base", "plus"):
                passed = [answer for answer in before if answer[tests] == "pass"]
                failed = [answer for answer in after if answer[tests] != "pass"]
                if len(passed) > len(after) - len(failed):
                    pairs.append((passed[0], failed[0]))
                    break
        yield other.subject.label, benchmark, pairs


def _prose(text: str) -> Markup:
    """Return a line as HTML, with a command in a block and words in backticks as code."""
    if text.startswith(SERVE):
        return Markup("{}<code class=command>{}</code>").format(SERVE, text.removeprefix(SERVE))
    parts = re.split(r"`([^`]+)`", text)
    return Markup().join(Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in enumerate(parts))


def _abridged(text: str) -> str:
    text = text.encode(errors="replace").decode()  # a server's JSON can hold half a surrogate pair
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n\n[{len(text) - 2 * half:,} characters more are in the answers folder]\n\n{text[-half:]}"
