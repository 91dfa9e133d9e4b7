"""`summary.csv`, `summary.md`, `fidelity.csv` and `experts.csv`, from whatever of a run has finished."""

from typing import Any

from winnow.checkpoint.plan import Plan
from winnow.evaluate.benchmarks import score_columns
from winnow.pipeline.artifacts import Artifacts, Evaluation, Variant
from winnow.report import experts
from winnow.report.data import data_warnings
from winnow.report.tables import Row, markdown_table, markdown_text, write_csv
from winnow.storage import read_record, read_records, write_text

FAILED = "failed"
AWAITS_SANDBOX = "awaits sandbox"

_FIDELITY = ("kl", "top1_agreement")


def write_summary(artifacts: Artifacts) -> None:
    artifacts.forget("report")
    rows = [_row(artifacts, variant) for variant in (None, *artifacts.variants)]
    by_source = [row for variant in artifacts.variants for row in _fidelity_by_source(artifacts, variant)]
    write_csv(artifacts.results / "summary.csv", rows)
    write_csv(artifacts.results / "fidelity.csv", by_source, ["method", "ratio", "source", "tokens", *_FIDELITY])
    planned = [(variant, artifacts.path("plan", variant.plan)) for variant in artifacts.variants]
    plans = [(variant, Plan.load(path)) for variant, path in planned if path.exists()]
    by_expert = [row for variant, plan in plans for row in experts.expert_rows(variant, plan)]
    write_csv(artifacts.results / "experts.csv", by_expert, experts.COLUMNS)

    brief = [{key: value for key, value in row.items() if key not in ("model", "checkpoint")} for row in rows]
    parts = [f"# {markdown_text(artifacts.run.model.name)}", markdown_table(brief)]
    if artifacts.settings.fidelity:
        parts.append("`kl` is in nats per token of held-out text; `top1_agreement` is a share of those tokens.")
    if artifacts.run.benchmarks:
        parts.append("Benchmark scores are pass@1, with greedy decoding.")
    if len(artifacts.heldout) > 1 and by_source:
        parts += ["## Fidelity by source", markdown_table(by_source)]
    if plans:
        parts += ["## Experts", "`experts.csv` gives every expert's score and fate under each method."]
        parts += experts.coverage_notes(plans[0][1])  # all plans come from one observation
    parts += ["## Data", "`data.md` shows what was drawn from each source."]
    parts += [f"Warning: {markdown_text(warning)}" for warning in data_warnings(artifacts)]
    parts += [f"Notice: {markdown_text(notice)}" for notice in artifacts.run.notices]
    write_text(artifacts.results / "summary.md", "\n\n".join(parts) + "\n")


def _row(artifacts: Artifacts, variant: Variant | None) -> Row:
    layout = artifacts.run.model.layout
    sizes: dict[str, Any] = {"parameters": layout.parameters, "size_bytes": layout.size_bytes}
    checkpoint, notes = None, []
    if variant and (record := artifacts.path("checkpoint", variant.checkpoint)).exists():
        sizes, checkpoint = read_record(record), record.parent.relative_to(artifacts.results).as_posix()
    elif variant:
        sizes, notes = {}, ["no checkpoint was written"]
    if variant and not variant.is_smaller:
        notes.append(f"not smaller: merge_keep_router leaves {variant.experts} slots for {variant.groups} groups")
    row: Row = {
        "model": artifacts.run.model.name,
        "method": variant.method if variant else "baseline",
        "ratio": variant.ratio if variant else 0.0,
        "experts": variant.experts if variant else layout.experts,
        "ratio_reached": 1 - variant.experts / layout.experts if variant else 0.0,
        "parameters": sizes.get("parameters"),
        "size_gb": sizes["size_bytes"] / 1e9 if sizes else None,
        **_fidelity(artifacts, variant),
        **{column: None for name in artifacts.run.benchmarks for column in score_columns(name)},
    }
    for evaluation in artifacts.evaluations:
        if evaluation.variant == variant:
            row |= _scores(artifacts, evaluation, notes)
    return row | {"checkpoint": checkpoint, "notes": "; ".join(notes)}


def _fidelity_by_source(artifacts: Artifacts, variant: Variant) -> list[Row]:
    path = artifacts.path("fidelity", variant.fidelity)
    if not (artifacts.settings.fidelity and path.exists()):
        return []
    measured = read_record(path)["sources"]
    return [
        {"method": variant.method, "ratio": variant.ratio, "source": source.spec.label, **measured[key]}
        for key, source in artifacts.heldout.items()
    ]


def _fidelity(artifacts: Artifacts, variant: Variant | None) -> Row:
    if not artifacts.settings.fidelity:
        return dict.fromkeys(_FIDELITY)
    if variant is None:
        return {"kl": 0.0, "top1_agreement": 1.0}  # by definition
    if not (sources := _fidelity_by_source(artifacts, variant)):
        return dict.fromkeys(_FIDELITY, FAILED)
    tokens = sum(source["tokens"] for source in sources)
    return {name: sum(source[name] * source["tokens"] for source in sources) / tokens for name in _FIDELITY}


def _scores(artifacts: Artifacts, evaluation: Evaluation, notes: list[str]) -> Row:
    name, columns = evaluation.benchmark, score_columns(evaluation.benchmark)
    answers, grades = (
        artifacts.path("answers", evaluation.answers),
        artifacts.path("grades", evaluation.grades),
    )
    if not (answers.exists() and grades.exists()):
        return dict.fromkeys(columns, AWAITS_SANDBOX if answers.exists() and not artifacts.run.can_grade else FAILED)
    record = read_record(grades)
    verdicts = record["verdicts"]
    if len(verdicts) < record["tasks_in_benchmark"]:
        notes.append(f"{name}: partial, the first {len(verdicts)} of {record['tasks_in_benchmark']} tasks")
    if cut_off := sum(answer["cut_off"] for answer in read_records(answers)):
        notes.append(f"{name}: {cut_off} cut off at max_new_tokens")
    return {column: sum(v[tests] == "pass" for v in verdicts) / len(verdicts) for column, tests in columns.items()}
