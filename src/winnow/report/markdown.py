"""Lay out `summary.md`, which a run prints at its end."""

import textwrap

from winnow.report import findings
from winnow.report.advice import SERVE, advice, calibration_notice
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
        ("Fidelity by source", findings.by_source(model_results), findings.SOURCES_LEGEND),
        ("Between the models", findings.comparisons(model_results), findings.COMPARISONS_LEGEND),
    ):
        parts += [f"## {title}", markdown_table(table), legend] if table else []
    if coverage:
        parts += ["## Experts", "`experts.csv` gives every expert's score and fate under each method.", *coverage]
    parts += ["## Data", "`data.md` shows what was drawn from each source, and `provenance.csv` how to repeat the run."]
    parts += map(markdown_text, remarks)
    parts += [
        "## Recommendation",
        *map(_advice_text, [*advice(files, model_results), *calibration_notice(files, model_results)]),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _advice_text(line: str) -> str:
    """Return a command as an indented block, since escapes would spoil it in a terminal."""
    if line.startswith(SERVE):
        return f"{SERVE.strip()}\n\n{textwrap.indent(line.removeprefix(SERVE), '    ')}"
    return markdown_text(line)
