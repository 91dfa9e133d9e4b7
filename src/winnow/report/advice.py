"""Say which model to ship, or else what to try."""

import math
from collections.abc import Iterator
from dataclasses import replace

from winnow.prune.methods.catalog import BEST_METHOD
from winnow.report.files import RunFiles
from winnow.report.model_results import ModelResult
from winnow.report.verdicts import NO_BASELINE, NO_SCORE, TOO_CLOSE, TOO_LOW, UNPAIRED

SERVE = "To serve it: "
# From the table in docs/gguf.md, for a run that has no rival of its own.
_SCALE = "For scale, llama.cpp's own Q4_K_M of a 1B Granite has about 0.04 on varied text, and its Q2_K 0.5."
_FAR_MORE = 2  # times the answer KL on text like the calibration data
_LEAST_SHARE = 0.5  # of the original's top-1 tokens, or of some benchmark's tasks, that shows that a model works


def by_budget(files: RunFiles, model_results: list[ModelResult]) -> Iterator[tuple[RunFiles, list[ModelResult]]]:
    """Yield the run as it would be with each of its budgets alone."""
    if not files.budgets:
        yield files, model_results
    for fit_gb, variants in files.budgets.items():
        models = [model for model in files.models if model.subject.variant in (None, *variants)]
        results = [result for result in model_results if result.subject.variant in (None, *variants)]
        yield replace(files, settings=files.settings.model_copy(update={"fit_gb": fit_gb}), models=models), results


def all_advice(files: RunFiles, model_results: list[ModelResult]) -> list[str]:
    """Return the advice for each budget, and then what holds for all."""
    lines = []
    for within, results in by_budget(files, model_results):
        headline, *steps = advice(within, results)
        lines += [f"For {within.settings.fit_gb:g} GB. {headline}" if len(files.budgets) > 1 else headline, *steps]
    return [*lines, *calibration_notice(files, model_results)]


def best_checkpoints(files: RunFiles, model_results: list[ModelResult]) -> list[str]:
    """Return for each budget the checkpoint that is recommended, or else the least damaged."""
    chosen = []
    for within, results in by_budget(files, model_results):
        written, best = [result for result in results if result.checkpoint], recommended(within, results)
        if written:
            fitting = [result for result in _candidates(within, results) if result.checkpoint] or written
            chosen.append((best if best and best.checkpoint else _least_damaged(within, fitting)).checkpoint)
    return list(dict.fromkeys(filter(None, chosen)))


def recommended(files: RunFiles, model_results: list[ModelResult]) -> ModelResult | None:
    """Return the smallest model whose every score is kept, or with `fit_gb` the one closest to the original."""
    if files.settings.fit_gb and not files.variants:
        return model_results[0]
    if not (qualified := _qualified(files, model_results)):
        return None
    return _closest(qualified) if files.settings.fit_gb else min(qualified, key=lambda r: (r.size_gb, _damage(r)))


def _qualified(files: RunFiles, model_results: list[ModelResult]) -> list[ModelResult]:
    """Return the candidates whose scores allow them to be recommended."""
    candidates = _candidates(files, model_results)
    kept = [other for other in candidates if other.verdicts and not _not_kept(other)]
    if not files.settings.fit_gb:
        return kept
    if not (files.settings.baseline and (files.benchmarks or files.models[0].harness)):  # no verdict can be had
        least = min((_shortfall(files, other, candidates) for other in candidates), default=0)
        kept = [other for other in candidates if _shortfall(files, other, candidates) == least and _works(other)]
    return [other for other in kept if other.fidelity]


def advice(files: RunFiles, model_results: list[ModelResult]) -> list[str]:
    """Return the report's headline, and then what to do next."""
    settings, original, best = files.settings, model_results[0], recommended(files, model_results)
    within = f"within {100 * settings.tolerance:g} points of the original"
    if best is original:
        return [f"Recommended: the original, which fits in {settings.fit_gb:g} GB as it is."]
    if best:
        claim = f"It is the smallest model that is {within} on every score."
        if settings.fit_gb:
            scores = f"are {within} on every score" if best.changes else _without_baseline(files, best, model_results)
            lowest = "the lowest answer KL"
            if best is not min(_qualified(files, model_results), key=_damage):
                lowest += ", within noise, and then the lowest on other kinds of text,"
            claim = f"It has {lowest} of those that fit in {settings.fit_gb:g} GB and {scores}."
        if len(_candidates(files, model_results)) == 1:
            judged = f"it is {within} on every score" if best.changes else "no score of the original's was measured"
            claim = f"It is the only candidate, and {judged}."
        partial = f" The scores are partial (limit={settings.limit})." if best.partial else ""
        return [
            f"Recommended: {_named(best, original)}. {claim}{partial}{_figures(files, best, model_results)}",
            *_use(files, best, model_results),
        ]
    if not (candidates := _candidates(files, model_results)):
        return [f"No model is recommended: none {'fits' if settings.fit_gb else 'is smaller than the original'}."]
    closest = _least_damaged(files, candidates)
    findings = "; ".join(_not_kept(closest)) or "no score was measured"
    return [
        f"No model is recommended: none is shown to be {within} on every score. "
        f"The {'least damaged' if len(candidates) > 1 else 'only candidate'} is {_named(closest, original)}: "
        f"{findings}.{_figures(files, closest, model_results)}",
        *(_use(files, closest, model_results) if settings.fit_gb else ()),
        *(f"Try {step}." for step in _steps(files, closest)),
    ]


def calibration_notice(files: RunFiles, model_results: list[ModelResult]) -> list[str]:
    """Return a notice unless `off_calibration` or an lm-eval task was measured."""
    if not files.variants or any(result.off_calibration or result.metrics for result in model_results[1:]):
        return []
    unless = ", unless `heldout` holds some" if files.settings.heldout else ""
    return [
        f"No other kind of text than the calibration data was measured{unless}. A smaller model loses most on other "
        "kinds: name some in `off_calibration`, or set lm_eval_tasks=arc_easy."
    ]


def _candidates(files: RunFiles, model_results: list[ModelResult]) -> list[ModelResult]:
    original, *others = model_results
    if fit_gb := files.settings.fit_gb:
        return [other for other in others if other.subject.variant and 0 < (other.size_gb or 0) <= fit_gb]
    return [other for other in others if 0 < (other.size_gb or 0) < (original.size_gb or 0)]


def _closest(results: list[ModelResult]) -> ModelResult:
    """Return the model with the lowest answer KL. Other kinds of text decide among those within noise of that."""
    lowest = min(results, key=_damage)
    return min([lowest, *(other for other in results if _is_level(other, lowest))], key=_other_text_kl)


def _other_text_kl(result: ModelResult) -> float:
    return kl.value if result.off_calibration and (kl := result.off_calibration.answer_kl) else float("inf")


def _least_damaged(files: RunFiles, candidates: list[ModelResult]) -> ModelResult:
    def failings(result: ModelResult) -> tuple[int, float]:
        return len(_not_kept(result, "worse")), _shortfall(files, result, candidates)

    fewest = min(map(failings, candidates))
    return _closest([other for other in candidates if failings(other) == fewest])


def _shares(result: ModelResult) -> dict[str, float]:
    """Return the scores that are shares of tasks. Of others, such as a perplexity, less may be better."""
    return {column: score.value for column, score in result.measured.items() if score.outcomes}


def _shortfall(files: RunFiles, result: ModelResult, candidates: list[ModelResult]) -> float:
    """Return the most by which a score trails the best candidate's, beyond the tolerance. A missing score is 0."""
    own, tolerance = _shares(result), files.settings.tolerance + 1e-9
    gaps = (share - own.get(column, 0) for other in candidates for column, share in _shares(other).items())
    return max(0.0, max(gaps, default=0) - tolerance)


def _works(result: ModelResult) -> bool:
    agreement = float(result.fidelity.agrees.mean()) if result.fidelity else 0
    return agreement >= _LEAST_SHARE or any(share > _LEAST_SHARE for share in _shares(result).values())


def _without_baseline(files: RunFiles, best: ModelResult, model_results: list[ModelResult]) -> str:
    """Say how the candidates were judged, where the original has no scores."""
    if not _shares(best):
        return "were compared with the original by KL alone"
    scores = ", ".join(f"{column} {share:.0%}" for column, share in _shares(best).items())
    is_level = not _shortfall(files, best, _candidates(files, model_results))
    standing = f"within {100 * files.settings.tolerance:g} points of" if is_level else "nearest to"
    return f"score {standing} the best of them ({scores}). The original was not scored"


def _use(files: RunFiles, result: ModelResult, model_results: list[ModelResult]) -> Iterator[str]:
    pruned = (other for other in model_results if other.subject.variant and other.subject.variant.steps)
    gaps = [gap for other in pruned if (gap := other.minus(result))]
    if files.settings.fit_gb and gaps and all(gap.value > 0 for gap in gaps):  # so this one keeps every expert
        is_clear = all((gap.low or 0) > 0 for gap in gaps)
        yield f"At this size, removing no experts is best{'' if is_clear else ', though not beyond noise'}."
    elif files.settings.fit_gb and (close := [other for other in model_results if _is_level(other, result)]):
        yield f"Its answer KL is within noise of that of {close[0].subject.label}. More `heldout` rows would tell."
    if result.serving:
        yield f"{SERVE}{result.serving.get(files.settings.runtime) or next(iter(result.serving.values()))}"


def _is_level(other: ModelResult, result: ModelResult) -> bool:
    gap = other.minus(result) if other is not result and other.subject.variant else None
    return bool(gap and (gap.low or 0) <= 0 <= (gap.high or 0))


def _damage(result: ModelResult) -> tuple[float, float]:
    all_tokens = float(result.fidelity.kl.mean()) if result.fidelity else float("inf")
    return result.answer_kl.value if result.answer_kl else all_tokens, -sum(
        change.difference for change in result.changes.values()
    )


def _named(result: ModelResult, original: ModelResult) -> str:
    return f"{result.subject.label}, at {result.size_gb:.3g} GB against {original.size_gb:.3g}"


def _not_kept(result: ModelResult, *names: str) -> list[str]:
    findings = []
    for column, verdict in result.verdicts.items():
        if verdict.name in (names or ("worse", "inconclusive")):
            needed = verdict.tasks_needed and f"about {verdict.tasks_needed:,} tasks would settle it"
            why = verdict.obstacle or needed
            findings.append(f"{column} is {verdict.name}" + (f" ({why})" if why else ""))
    return findings


def _figures(files: RunFiles, result: ModelResult, model_results: list[ModelResult]) -> str:
    """Return the sentences that must go with a model's name: its KL, on other text too, beside a known model's."""
    if not (own := result.answer_kl) or not own.value:
        return _tool_calls(result)
    compared = (other for other in model_results if other.subject.method == "compare" and other is not result)
    rivals = [sentence for rival in compared for sentence in _against(result, own.value, rival)]
    sentences = [*_on_other_text(result, own.value, _qualified(files, model_results)), *(rivals or [_SCALE])]
    return f" {' '.join(sentences)}{_tool_calls(result)}"


def _against(result: ModelResult, own: float, rival: ModelResult) -> Iterator[str]:
    """Set a model's KL beside a rival's, on both kinds of text, since it may lead on one alone."""

    def times(ratio: float) -> str:
        return f"{float(f'{ratio:.2g}'):,g} times"

    if (kl := rival.answer_kl) and kl.value:
        named = f"{rival.subject.label}, which takes {rival.size_gb:.3g} GB"
        ours, theirs = _other_text_kl(result), _other_text_kl(rival)
        other = f", and {times(ours / theirs)} on other kinds of text" if theirs and ours + theirs < math.inf else ""
        yield f"It has {times(own / kl.value)} the answer KL of {named}{other}."


def _on_other_text(result: ModelResult, own: float, alternatives: list[ModelResult]) -> Iterator[str]:
    if not result.off_calibration or not (kl := result.off_calibration.answer_kl):
        yield f"Its answer KL is {own:.2g}."
        return
    if kl.value > _FAR_MORE * own:
        yield f"It has lost far more on other kinds of text: an answer KL of {kl.value:.2g} against {own:.2g}."
    else:
        yield f"Its answer KL is {own:.2g}, and {kl.value:.2g} on other kinds of text."
    general = min(alternatives, key=_other_text_kl, default=result)
    gap = general.off_calibration and result.off_calibration.minus(general.off_calibration)
    if gap and (gap.low or 0) > 0:
        named = f"{general.subject.label}, at {general.size_gb:.3g} GB"
        yield f"For such text take {named}, which has {_other_text_kl(general):.2g} there."
    elif kl.value > _FAR_MORE * own:
        yield "To keep more of such text, add some to `dataset`."


def _tool_calls(result: ModelResult) -> str:
    if not (result.fidelity and (share := result.fidelity.tool_calls)):
        return ""
    calls = f"the original's {result.fidelity.cells()['tool_calls_compared']:,} tool calls"
    return f" It reproduces {share.value:.0%} of {calls} ({share.low:.0%} to {share.high:.0%})."


def _steps(files: RunFiles, closest: ModelResult) -> Iterator[str]:
    settings, variant = files.settings, closest.subject.variant
    obstacles = {column: verdict.obstacle for column, verdict in closest.verdicts.items()}
    if not closest.verdicts:
        yield "benchmarks=humaneval,mbpp, or the lm_eval_tasks that are closest to your use"
    elif not settings.baseline:
        yield "baseline=true, since a verdict needs the original's scores"
    elif not {NO_SCORE, NO_BASELINE}.isdisjoint(obstacles.values()):
        yield "the same command again, once the cause of the missing scores is mended"
    is_losing = any(change.difference <= 1e-9 - settings.tolerance for change in closest.changes.values())
    if variant and (is_losing or not closest.verdicts):
        if (
            variant.steps
            and not any("refit" in other.steps for other in files.variants)
            and not files.model.layout.unable
        ):
            yield f"method={BEST_METHOD}, which loses less and needs no new observation"
        if is_losing:
            smaller_loss = f"a lower ratio than {variant.ratio:g}" if variant.steps else "a format with more bits"
            named = " or ".join(key for key in ("fit_gb", "vram_gb", "ram_gb") if key in settings.chosen) or "fit_gb"
            yield f"{f'a larger {named}' if settings.fit_gb else smaller_loss}, or more calibration data like the tasks"
    if any(verdict.tasks_needed or verdict.obstacle == TOO_CLOSE for verdict in closest.verdicts.values()):
        if closest.partial:
            yield f"more tasks than limit={settings.limit}"
        elif "smoke" in files.benchmarks:
            yield "benchmarks=humaneval,mbpp, since smoke has too few tasks to show a small loss"
        elif not is_losing:
            loss = max(-change.low for change in closest.changes.values())
            yield f"tolerance={loss + 0.0005:.3f}, if you accept that loss: these tasks rule out a larger one"
    if unjudged := [column for column, obstacle in obstacles.items() if obstacle in (UNPAIRED, TOO_LOW)]:
        yield f"other tasks in place of {', '.join(unjudged)}, which can't show a loss here"
