"""Lay out `summary.md`, and the part of it that a run prints at its end."""

import textwrap

from winnow.report import findings
from winnow.report.advice import SERVE, all_advice
from winnow.report.files import RunFiles
from winnow.report.model_results import ModelResult
from winnow.report.tables import Row, markdown_table, markdown_text


def summary_text(
    files: RunFiles, rows: list[Row], model_results: list[ModelResult], coverage: list[str], remarks: list[str]
) -> str:
    parts = [f"# {markdown_text(files.model.name)}", markdown_table(findings.overview(rows, model_results))]
    parts += map(markdown_text, findings.legends(files, model_results))
    for title, table, legend in (
        ("Against the original", findings.changes(model_results), findings.CHANGES_LEGEND),
        ("Why answers failed", findings.reasons(model_results), findings.REASONS_LEGEND),
        ("Fidelity by source", findings.by_source(files, model_results), findings.SOURCES_LEGEND),
        ("On plain text", findings.plain_text(files, model_results), findings.PLAIN_LEGEND),
        ("Between the models", findings.comparisons(model_results), findings.COMPARISONS_LEGEND),
    ):
        parts += [f"## {title}", markdown_table(table), legend] if table else []
    if coverage:
        parts += ["## Experts", "`experts.csv` gives every expert's score and fate under each method.", *coverage]
    parts += ["## Data", "`data.md` shows what was drawn from each source, and `provenance.csv` how to repeat the run."]
    parts += map(markdown_text, remarks)
    parts += [
        "## Recommendation",
        *map(_advice_text, all_advice(files, model_results)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def ending_text(files: RunFiles, rows: list[Row], model_results: list[ModelResult], remarks: list[str]) -> str:
    """Return what a run ends with: one table, all warnings, and the recommendation."""
    notes = [*findings.legends(files, model_results), *remarks]
    warnings = (markdown_text(note) for note in notes if note.startswith("Warning: "))
    advice = map(_advice_text, all_advice(files, model_results))
    return "\n\n".join([markdown_table(findings.overview(rows, model_results)), *warnings, *advice]) + "\n"


def _advice_text(line: str) -> str:
    """Return a command as an indented block, since escapes would spoil it in a terminal."""
    if line.startswith(SERVE):
        return f"{SERVE.strip()}\n\n{textwrap.indent(line.removeprefix(SERVE), '    ')}"
    return markdown_text(line)
