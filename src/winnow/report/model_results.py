"""All that is known of each model of a run, read from whatever has finished."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from winnow.evaluate.benchmarks import score_columns
from winnow.evaluate.loops import ends_in_a_loop
from winnow.pipeline.artifacts import Artifacts
from winnow.pipeline.subjects import Evaluation, Harness, Subject
from winnow.report.statistics import Change, Score, paired_change, pass_at
from winnow.report.tables import Row
from winnow.storage import read_record, read_records

FAILED = "failed"
AWAITS_SANDBOX = "awaits sandbox"
HARNESS_MEAN = "lm_eval_mean"

_USUAL_K = (5, 10, 100)


@dataclass
class ModelResult:
    subject: Subject
    parameters: int | None = None
    size_gb: float | None = None
    fidelity: list[Row] = field(default_factory=list)  # per held-out source
    scores: dict[str, Score | str] = field(default_factory=dict)  # by column; text says why there is none
    changes: dict[str, Change] = field(default_factory=dict)  # by column, against the original
    answers: dict[str, list[Row]] = field(default_factory=dict)  # by benchmark, each with its verdict if it has one
    settings: dict[str, Any] = field(default_factory=dict)  # of generation
    metrics: dict[str, str] = field(default_factory=dict)  # what each of lm-eval's columns holds
    notes: list[str] = field(default_factory=list)

    @property
    def measured(self) -> dict[str, Score]:
        return {column: score for column, score in self.scores.items() if isinstance(score, Score)}

    def overall(self, measure: str) -> float | None:
        """`kl` or `top1_agreement`, over all held-out tokens."""
        tokens = sum(source["tokens"] for source in self.fidelity)
        return sum(source[measure] * source["tokens"] for source in self.fidelity) / tokens if tokens else None


def read_model_results(artifacts: Artifacts) -> list[ModelResult]:
    """The original comes first."""
    model_results = [_model_result(artifacts, subject) for subject in artifacts.subjects]
    original = model_results[0].measured
    for result in model_results[1:]:
        pairs = (
            (column, paired_change(original[column], own))
            for column, own in result.measured.items()
            if column in original
        )
        result.changes = {column: change for column, change in pairs if change}
    return model_results


def all_columns(model_results: list[ModelResult]) -> list[str]:
    return list(dict.fromkeys(column for result in model_results for column in result.scores))


def _model_result(artifacts: Artifacts, subject: Subject) -> ModelResult:
    result, variant = ModelResult(subject), subject.variant
    sizes = dict(artifacts.run.model.layout)
    if subject.method != "baseline":
        sizes = read_record(path) if (path := artifacts.path(*subject.source)).exists() else {}
    if sizes:
        result.parameters, result.size_gb = sizes["parameters"], sizes["size_bytes"] / 1e9
    else:
        result.notes.append("no checkpoint was written" if variant else "the model could not be read")
    if variant and not variant.is_smaller:
        result.notes.append(
            f"not smaller: merge_keep_router leaves {variant.experts} slots for {variant.groups} groups"
        )
    if variant and artifacts.settings.fidelity and (path := artifacts.path("fidelity", variant.fidelity)).exists():
        measured = read_record(path)["sources"]
        result.fidelity = [{"source": own.spec.label, **measured[key]} for key, own in artifacts.heldout.items()]
    for evaluation in artifacts.evaluations:
        if evaluation.subject == subject:
            _add_benchmark(result, artifacts, evaluation)
    for harness in artifacts.harnesses:
        if harness.subject == subject:
            _add_harness(result, artifacts, harness)
    return result


def _add_benchmark(result: ModelResult, artifacts: Artifacts, evaluation: Evaluation) -> None:
    name, samples = evaluation.benchmark, artifacts.settings.samples
    columns = {
        f"{column}_pass@{k}" if k > 1 else column: (tests, k)
        for column, tests in score_columns(name).items()
        for k in sorted({1, samples, *(k for k in _USUAL_K if k < samples)})
    }
    result.scores |= dict.fromkeys(columns, FAILED)
    if not (path := artifacts.path("answers", evaluation.answers)).exists():
        return
    answers = [own | {"looping": own["cut_off"] and ends_in_a_loop(own["code"])} for own in read_records(path)]
    result.answers[name] = answers
    if not (path := artifacts.path("grades", evaluation.grades)).exists():
        result.scores |= dict.fromkeys(columns, FAILED if artifacts.run.can_grade else AWAITS_SANDBOX)
        return
    record = read_record(path)
    for answer, verdict in zip(answers, record["verdicts"], strict=True):
        answer |= verdict
    tasks = [list(own) for _, own in groupby(answers, lambda answer: answer["task_id"])]
    for column, (tests, k) in columns.items():
        passes = (sum(answer[tests] == "pass" for answer in task) for task in tasks)
        result.scores[column] = Score.of_tasks([pass_at(k, samples, passed) for passed in passes])
    result.settings = result.settings or record["settings"]
    if len(tasks) < record["tasks_in_benchmark"]:
        result.notes.append(f"{name}: partial, the first {len(tasks)} of {record['tasks_in_benchmark']} tasks")
    if cut_off := sum(answer["cut_off"] for answer in answers):
        looping = sum(answer["looping"] for answer in answers)
        result.notes.append(f"{name}: {cut_off} cut off at max_new_tokens, {looping} of them looping")
    if samples > 1 and all(len({answer["code"] for answer in task}) == 1 for task in tasks):
        result.notes.append(f"{name}: each task's samples are all the same, so `temperature` had no effect")


def _add_harness(result: ModelResult, artifacts: Artifacts, harness: Harness) -> None:
    scores: dict[str, Score | str] = {}
    for name, key in harness.scores.items():
        if not (path := artifacts.path("harness", key)).exists():
            scores[harness_column(name)] = FAILED
            continue
        for title, own in read_record(path)["scores"].items():
            column, outcomes = harness_column(title), own["outcomes"]
            scores[column] = Score.of_tasks(outcomes) if outcomes else Score.of_estimate(own["value"], own["stderr"])
            split = f", on the {own['split']} split" if own["split"] else ""
            result.metrics[column] = f"{own['metric']}, {own['shots']}-shot{split}"
            if own["tasks"] < own["tasks_in_benchmark"]:
                result.notes.append(f"{title}: partial, {own['tasks']} of {own['tasks_in_benchmark']} tasks")
    shares = [score for score in scores.values() if isinstance(score, Score) and score.outcomes]
    if len(shares) == len(scores) > 1:
        scores[HARNESS_MEAN] = Score.mean_of(shares)
    result.scores |= scores


def harness_column(task: str) -> str:
    """A task of the user's own may be named like one of our columns."""
    ours = ("model", "method", "ratio", "experts", "parameters", "kl", "checkpoint", "notes", "prompt", "samples")
    return (
        f"lm_eval_{task}"
        if task in (*ours, "thinking", "humaneval", "humaneval_plus", "mbpp", "mbpp_plus", "smoke")
        else task
    )
