"""Lay out `summary.md`, and the part of it that a run prints at its end."""

import textwrap

from winnow.report import findings
from winnow.report.advice import SERVE, all_advice
from winnow.report.files import RunFiles
from winnow.report.model_results import ModelResult
from winnow.report.tables import Row, markdown_table, markdown_text

_RECOMMENDATION = "## Recommendation"


def summary_text(
    files: RunFiles, rows: list[Row], model_results: list[ModelResult], coverage: list[str], remarks: list[str]
) -> str:
    parts = [f"# {markdown_text(files.model.name)}", markdown_table(findings.overview(rows, model_results))]
    parts += map(markdown_text, findings.legends(files, model_results))
    for title, table, legend in (
        ("Against the original", findings.changes(model_results), findings.CHANGES_LEGEND),
        ("Why answers failed", findings.reasons(model_results), findings.REASONS_LEGEND),
        ("Fidelity by source", findings.by_source(files, model_results), findings.SOURCES_LEGEND),
        ("Between the models", findings.comparisons(model_results), findings.COMPARISONS_LEGEND),
    ):
        parts += [f"## {title}", markdown_table(table), legend] if table else []
    if coverage:
        parts += ["## Experts", "`experts.csv` gives every expert's score and fate under each method.", *coverage]
    parts += ["## Data", "`data.md` shows what was drawn from each source, and `provenance.csv` how to repeat the run."]
    parts += map(markdown_text, remarks)
    parts += [
        _RECOMMENDATION,
        *map(_advice_text, all_advice(files, model_results)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def brief(summary: str) -> str:
    """Return the parts of `summary.md` that a run ends with: the first table, all warnings, and the recommendation."""
    body, _, recommendation = summary.rpartition(f"\n{_RECOMMENDATION}\n")
    title, table, *others = body.strip().split("\n\n")
    warnings = [paragraph for paragraph in others if paragraph.startswith("Warning: ")]
    return "\n\n".join([title, table, *warnings, recommendation.lstrip("\n")])


def _advice_text(line: str) -> str:
    """Return a command as an indented block, since escapes would spoil it in a terminal."""
    if line.startswith(SERVE):
        return f"{SERVE.strip()}\n\n{textwrap.indent(line.removeprefix(SERVE), '    ')}"
    return markdown_text(line)
