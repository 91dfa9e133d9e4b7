"""Turn results into the tables and sentences that both `summary.md` and `report.html` show."""

from collections import Counter
from itertools import pairwise

from winnow.data.kinds import Kind
from winnow.evaluate.code.grade import REASONS
from winnow.quantise.formats import GGUF
from winnow.report.files import RunFiles
from winnow.report.model_results import ModelResult, all_columns, by_answer_kl
from winnow.report.statistics import Change, Score
from winnow.report.tables import Row

_BRIEF = ("parameters", "size_gb")
_PLAIN_TITLES = ("Mean KL", "99.9% KL", "Same top token")
_PROMPTS = {"prefill": "EvalPlus's chat prompt", "chat": "a chat prompt without prefill", "base": "a base-model prompt"}

CHANGES_LEGEND = (
    "Lost and gained count tasks. A score is kept where its paired interval rules out a larger loss than `tolerance`, "
    "and worse where it shows one. Tasks needed would settle an inconclusive one, if they went as these did."
)
COMPARISONS_LEGEND = (
    "Each model's answer KL less that of the next closer one, paired on the same rows. comparisons.csv has every pair."
)
SOURCES_LEGEND = (
    "Mean KL by the kind of token that is predicted. p99 is the 99th percentile over answer tokens. Calls are those "
    "that the original reproduces, of those held out."
)
PLAIN_LEGEND = "These are llama-perplexity's figures, which count the second half of each sequence of plain text."
REASONS_LEGEND = "Answers that fail any test, added ones too. Looping answers are among those cut off."


def overview(rows: list[Row], model_results: list[ModelResult]) -> list[Row]:
    columns = all_columns(model_results)
    return [
        {"model": result.subject.label}
        | {name: row[name] for name in _BRIEF}
        | {name: _with_interval(row, name) for name in ("answer_kl", "off_calibration_kl", "tool_calls_reproduced")}
        | {name: row[name] for name in ("kl", "top1_agreement")}
        | {column: shown(result.scores.get(column)) for column in columns}
        | {"notes": "; ".join(filter(None, ["recommended" if row["recommended"] else "", row["notes"]]))}
        for row, result in zip(rows, model_results, strict=True)
    ]


def by_source(files: RunFiles, model_results: list[ModelResult]) -> list[Row]:
    def row(cells: Row) -> Row:
        calls = f"{cells['tool_calls_compared']} of {cells['tool_calls']}" if cells["tool_calls"] else None
        return (
            {
                "rows": cells["answer_rows"],
                "answer_kl": _with_interval(cells, "answer_kl"),
                "p99": cells["answer_kl_p99"],
            }
            | {kind.name.lower().replace("_", " "): cells[f"{kind.name.lower()}_kl"] for kind in Kind}
            | {"calls": calls, "reproduced": _with_interval(cells, "tool_calls_reproduced")}
        )

    return [
        {"model": result.subject.label, "source": files.heldout_names[source]} | row(divergence.cells())
        for result in model_results
        for source, divergence in result.by_source.items()
    ]


def on_plain_text(files: RunFiles, result: ModelResult) -> dict[str, Row]:
    """Return `llama-perplexity`'s figures, by the name of each held-out source that is plain text."""
    samples = files.heldout if result.by_source else []
    found = {sample.label: result.by_source[sample.label].plain_cells(sample.lengths()) for sample in samples}
    return {
        files.heldout_names[label]: dict(zip(_PLAIN_TITLES, cells.values(), strict=True))
        for label, cells in found.items()
        if cells
    }


def plain_text(files: RunFiles, model_results: list[ModelResult]) -> list[Row]:
    return [
        {"model": result.subject.label, "source": source} | figures
        for result in model_results
        for source, figures in on_plain_text(files, result).items()
    ]


def comparisons(model_results: list[ModelResult]) -> list[Row]:
    return [
        {
            "model": further.subject.label,
            "against": closer.subject.label,
            "difference": shown(difference := further.minus(closer)),
            "verdict": "further" if difference and (difference.low or 0) > 0 else "within noise",
        }
        for closer, further in pairwise(by_answer_kl(model_results))
    ]


def legends(files: RunFiles, model_results: list[ModelResult]) -> list[str]:
    lines = []
    if files.heldout:
        lines.append(
            "answer_kl is the divergence from the original, in nats per held-out token that the model would itself "
            "generate. kl and top1_agreement count the prompts too."
        )
    if any(result.fidelity and result.fidelity.tool_calls for result in model_results):
        lines.append("tool_calls_reproduced is a share of the held-out calls that the original reproduces exactly.")
    notes = (GGUF.note if result.subject.is_gguf else result.subject.stored_as.note for result in model_results)
    lines += dict.fromkeys(filter(None, notes))
    if files.heldout or all_columns(model_results):
        lines.append("Brackets hold 95% intervals.")
    by_options: dict[str, list[str]] = {}
    for result in model_results:
        if result.settings:
            by_options.setdefault(described(result.settings), []).append(result.subject.label)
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
            "change": shown_change(change),
            "lost": change.lost,
            "gained": change.gained,
            "p": "under 0.001" if change.p < 0.001 else f"{change.p:.3f}",
            "verdict": result.verdicts[column].name,
            "tasks needed": result.verdicts[column].tasks_needed,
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


def shown_change(change: Change) -> str:
    return f"{change.difference:+.3f} ({change.low:+.3f} to {change.high:+.3f})"


def _with_interval(cells: Row, name: str) -> float | str | None:
    if not isinstance(value := cells[name], float) or cells[f"{name}_low"] == cells[f"{name}_high"]:
        return value
    return shown(Score(value, cells[f"{name}_low"], cells[f"{name}_high"]))


def shown(score: Score | str | None) -> str | None:
    if not isinstance(score, Score):
        return score
    digits = 4 if 0 < abs(score.value) < 0.01 else 3
    interval = "" if score.low is None else f" ({score.low:.{digits}f} to {score.high:.{digits}f})"
    return f"{score.value:.{digits}f}{interval}"


def described(settings: Row) -> str:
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
