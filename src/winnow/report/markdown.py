"""Lay out `summary.md`, which a run prints at its end."""

from winnow.report import findings
from winnow.report.files import RunFiles
from winnow.report.model_results import ModelResult
from winnow.report.summary import FIDELITY_COLUMNS, fidelity_rows
from winnow.report.tables import Row, markdown_table, markdown_text


def summary_text(
    files: RunFiles, rows: list[Row], model_results: list[ModelResult], coverage: list[str], remarks: list[str]
) -> str:
    parts = [f"# {markdown_text(files.run.model.name)}", markdown_table(findings.overview(rows, model_results))]
    parts += map(markdown_text, findings.legends(files, model_results))
    if changes := findings.changes(model_results):
        parts += ["## Against the original", markdown_table(changes), findings.CHANGES_LEGEND]
        parts.append(markdown_text(findings.advice(model_results) or ""))
    if reasons := findings.reasons(model_results):
        parts += ["## Why answers failed", markdown_table(reasons), findings.REASONS_LEGEND]
    if len(files.heldout) > 1 and (by_source := fidelity_rows(model_results)):
        parts += [
            "## Fidelity by source",
            markdown_table([{key: row[key] for key in FIDELITY_COLUMNS} for row in by_source]),
        ]
    if coverage:
        parts += ["## Experts", "`experts.csv` gives every expert's score and fate under each method.", *coverage]
    parts += ["## Data", "`data.md` shows what was drawn from each source.", *map(markdown_text, remarks)]
    return "\n\n".join(filter(None, parts)) + "\n"
