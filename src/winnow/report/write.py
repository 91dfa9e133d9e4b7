"""Write every table and the page, from whatever of a run has finished."""

from winnow.prune.checkpoint.plan import Plan
from winnow.report import experts, findings, history, summary
from winnow.report.advice import best_checkpoints
from winnow.report.cards import update_cards
from winnow.report.contamination import add_marks
from winnow.report.data import data_warnings
from winnow.report.files import ENDING, RunFiles
from winnow.report.markdown import ending_text, summary_text
from winnow.report.model_results import read_model_results
from winnow.report.page import page_text
from winnow.report.provenance import provenance_rows
from winnow.report.tables import write_csv
from winnow.store.files import write_record, write_text


def write_report(files: RunFiles, run_key: str | None) -> None:
    """Write them all. `run_key` names a finished run in `runs.csv`."""
    results, model_results = files.results, read_model_results(files)
    add_marks(files, model_results)
    rows = summary.summary_rows(files, model_results)
    write_csv(results / "summary.csv", rows)
    write_csv(results / "fidelity.csv", summary.fidelity_rows(files, model_results), summary.FIDELITY_COLUMNS)
    write_csv(results / "comparisons.csv", summary.comparison_rows(model_results), summary.COMPARISON_COLUMNS)
    devices = sorted({result.fidelity_device for result in model_results if result.fidelity_device})
    write_csv(results / "provenance.csv", provenance := provenance_rows(files, devices))
    write_csv(results / "answers.csv", summary.answer_rows(model_results), summary.ANSWER_COLUMNS)
    planned = {model.subject.variant.unquantised: model.plan for model in files.models if model.subject.variant}
    plans = [(variant, Plan.load(path)) for variant, path in planned.items() if path and path.exists()]
    write_csv(results / "experts.csv", [row for pair in plans for row in experts.expert_rows(*pair)], experts.COLUMNS)
    if run_key:
        history.remember_run(files, run_key, rows, [findings.on_plain_text(files, result) for result in model_results])
    history.write_runs(files)

    coverage = experts.coverage_notes(plans[0][1]) if plans else []  # all plans come from one observation
    remarks = [f"Warning: {warning}" for warning in data_warnings(files.samples)]
    remarks += [f"Notice: {notice}" for notice in files.notices]
    write_text(results / "summary.md", summary_text(files, rows, model_results, coverage, remarks))
    write_text(results / "report.html", page_text(files, rows, model_results, plans, coverage + remarks, provenance))
    ending = ending_text(files, rows, model_results, coverage + remarks)
    write_record(results / ENDING, {"text": ending, "checkpoints": best_checkpoints(files, model_results)})
    update_cards(files, model_results)
