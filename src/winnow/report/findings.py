"""Turn results into the tables and sentences that both `summary.md` and `report.html` show."""

from collections import Counter

from winnow.evaluate.grade import REASONS
from winnow.report.files import RunFiles
from winnow.report.model_results import HARNESS_MEAN, ModelResult, all_columns
from winnow.report.statistics import Score
from winnow.report.tables import Row

_BRIEF = ("method", "ratio", "experts", "ratio_reached", "parameters", "size_gb", "kl", "top1_agreement")
_PROMPTS = {"prefill": "EvalPlus's chat prompt", "chat": "a chat prompt without prefill", "base": "a base-model prompt"}

CHANGES_LEGEND = (
    "Lost and gained count tasks. p is from a paired test, and a change is within noise where p is 0.05 or more. "
    "That does not show that the models are equal: the interval says how large a change may have been missed."
)
REASONS_LEGEND = "Answers that fail any test, added ones too. Looping answers are among those cut off."


def overview(rows: list[Row], model_results: list[ModelResult]) -> list[Row]:
    columns = all_columns(model_results)
    return [
        {name: row[name] for name in _BRIEF}
        | ({"method": row["model"]} if row["method"] == "compare" else {})
        | {column: _shown(result.scores.get(column)) for column in columns}
        | {"notes": row["notes"]}
        for row, result in zip(rows, model_results, strict=True)
    ]


def legends(files: RunFiles, model_results: list[ModelResult]) -> list[str]:
    lines = []
    if files.heldout:
        lines.append("kl is in nats per token of held-out text; top1_agreement is a share of those tokens.")
    if all_columns(model_results):
        lines.append("Scores have their 95% intervals in brackets.")
    by_options: dict[str, list[str]] = {}
    for result in model_results:
        if result.settings:
            by_options.setdefault(_described(result.settings), []).append(result.subject.label)
    for how, labels in by_options.items():
        whose = f" of {', '.join(labels)}" if len(by_options) > 1 else ""
        lines.append(f"Code scores{whose} are pass@1 unless named otherwise, with {how}.")
    dtypes = {result.settings.get("dtype") for result in model_results if result.subject.method != "compare"} - {None}
    if len(dtypes) > 1:
        lines.append(
            f"Warning: these models answered in different types ({', '.join(sorted(map(str, dtypes)))}), so a change "
            "may come from rounding. Set `dtype` to one of them to score all alike."
        )
    if metrics := {column: text for result in model_results for column, text in result.metrics.items()}:
        lines.append(f"From lm-eval: {'; '.join(f'{column} is {text}' for column, text in metrics.items())}.")
    return lines


def changes(model_results: list[ModelResult]) -> list[Row]:
    return [
        {
            "model": result.subject.label,
            "score": column,
            "change": f"{change.difference:+.3f} ({change.low:+.3f} to {change.high:+.3f})",
            "lost": change.lost,
            "gained": change.gained,
            "p": "under 0.001" if change.p < 0.001 else f"{change.p:.3f}",
            "verdict": change.verdict,
        }
        for result in model_results
        for column, change in result.changes.items()
    ]


def reasons(model_results: list[ModelResult]) -> list[Row]:
    return [
        {
            "model": result.subject.label,
            "benchmark": benchmark,
            "answers": len(answers),
            **{reason: Counter(answer["reason"] for answer in answers)[reason] for reason in REASONS},
            "looping": sum(answer["looping"] and answer["reason"] == "cut off" for answer in answers),
        }
        for result in model_results
        for benchmark, answers in result.answers.items()
        if "reason" in answers[0]
    ]


def advice(model_results: list[ModelResult]) -> str | None:
    """Say which model to ship, as far as the scores can tell."""
    original, *others = model_results
    candidates = [
        other
        for other in others
        if other.changes
        and len(other.measured) == len(other.scores)
        and 0 < (other.size_gb or 0) < (original.size_gb or 0)
    ]
    if not candidates:
        return None

    def drop(result: ModelResult) -> float:
        return -sum(change.difference for column, change in result.changes.items() if column != HARNESS_MEAN)

    def worse(result: ModelResult) -> list[str]:
        return [column for column, change in result.changes.items() if change.verdict == "worse"]

    not_worse = [result for result in candidates if not worse(result)]
    best = (
        min(not_worse, key=lambda other: (other.size_gb, drop(other), other.overall("kl") or 0))
        if not_worse
        else min(candidates, key=drop)
    )
    named = f"{best.subject.label}, at {best.size_gb:.3g} GB against {original.size_gb:.3g}"
    if not not_worse:
        closest = f"The closest is {named}; it is worse on {', '.join(worse(best))}."
        return f"Every smaller model is worse than the original beyond noise. {closest}"
    if not any(score.value for score in original.measured.values()):
        return "The original itself scores 0, so these scores can't tell the models apart."
    column, change = min(best.changes.items(), key=lambda item: item[1].low)
    unpaired = ", ".join(name for name in best.scores if name not in best.changes)
    return (
        f"The smallest model with no {'paired ' if unpaired else ''}score worse than the original's beyond noise is "
        f"{named}. These tasks can't rule out a loss of {max(0, -100 * change.low):.0f} points on {column}."
    ) + (f" Check {unpaired} yourself: no paired test was possible." if unpaired else "")


def _shown(score: Score | str | None) -> str | None:
    if not isinstance(score, Score):
        return score
    return f"{score.value:.3f}" + ("" if score.low is None else f" ({score.low:.3f} to {score.high:.3f})")


def _described(settings: Row) -> str:
    drawn = (
        f"{settings['samples']} sample(s) at temperature {settings['temperature']:g} and top_p {settings['top_p']:g}"
    )
    parts = [
        _PROMPTS.get(settings.get("prompt", ""), "EvalPlus's prompt"),
        "thinking" if settings["thinking"] else "",
        drawn if settings["temperature"] else "greedy decoding",
        f"at most {settings['max_new_tokens']:,} new tokens",
        "through a server" if settings.get("server_command") else "",
    ]
    return ", ".join(filter(None, parts))
