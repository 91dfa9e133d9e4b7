"""Write every table and the page, from whatever of a run has finished."""

from winnow.checkpoint.plan import Plan
from winnow.pipeline.artifacts import Artifacts
from winnow.report import experts, history, summary
from winnow.report.data import data_warnings
from winnow.report.markdown import summary_text
from winnow.report.model_results import read_model_results
from winnow.report.page import page_text
from winnow.report.tables import write_csv
from winnow.storage import write_text


def write_report(artifacts: Artifacts, is_finished: bool) -> None:
    artifacts.forget("report")
    results, model_results = artifacts.results, read_model_results(artifacts)
    rows = summary.summary_rows(artifacts, model_results)
    write_csv(results / "summary.csv", rows)
    write_csv(results / "fidelity.csv", summary.fidelity_rows(model_results), summary.FIDELITY_COLUMNS)
    write_csv(results / "answers.csv", summary.answer_rows(model_results), summary.ANSWER_COLUMNS)
    planned = [(variant, artifacts.path("plan", variant.plan)) for variant in artifacts.variants]
    plans = [(variant, Plan.load(path)) for variant, path in planned if path.exists()]
    write_csv(results / "experts.csv", [row for pair in plans for row in experts.expert_rows(*pair)], experts.COLUMNS)
    if is_finished:
        history.remember_run(artifacts, rows)
    history.write_runs(artifacts)

    coverage = experts.coverage_notes(plans[0][1]) if plans else []  # all plans come from one observation
    remarks = [f"Warning: {warning}" for warning in data_warnings(artifacts)]
    remarks += [f"Notice: {notice}" for notice in artifacts.run.notices]
    write_text(results / "summary.md", summary_text(artifacts, rows, model_results, coverage, remarks))
    write_text(results / "report.html", page_text(artifacts, rows, model_results, plans, coverage + remarks))
