"""Read all that is known of each model of a run, from whatever has finished."""

import re
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from winnow.evaluate.code.benchmarks import score_columns
from winnow.evaluate.subjects import Subject
from winnow.report.fidelity import Divergence
from winnow.report.files import FEWEST_TO_CHOOSE_BY, BenchmarkFiles, ModelFiles, RunFiles
from winnow.report.statistics import Change, Score, paired_change, pass_at
from winnow.report.tables import Row
from winnow.report.verdicts import Verdict, judge
from winnow.store.files import read_record, read_records, read_tensor_record

FAILED = "failed"
AWAITS_SANDBOX = "awaits sandbox"
HARNESS_MEAN = "lm_eval_mean"

_USUAL_K = (5, 10, 100)
_FEW_ROWS = 5  # without a size budget
_OWN_COLUMNS = (
    *("model", "method", "ratio", "format", "experts", "parameters", "recommended", "checkpoint", "notes"),
    *(
        "kl",
        "kl_p999",
        "answer_kl",
        "off_calibration_kl",
        "tool_calls_reproduced",
        "tolerance",
        "prompt",
        "samples",
        "thinking",
    ),
    *("humaneval", "humaneval_plus", "mbpp", "mbpp_plus", "smoke"),
)


_LEAST_REPEATS, _LEAST_LENGTH, _LONGEST_PERIOD = 3, 120, 2000  # the last two in characters


@dataclass
class ModelResult:
    subject: Subject
    parameters: int | None = None
    size_gb: float | None = None
    serving: dict[str, str] = field(default_factory=dict)  # commands, by runtime
    card_commands: list[str] = field(default_factory=list)  # the same, to be run in its folder
    checkpoint: str | None = None  # its folder, relative to the results folder
    fidelity: Divergence | None = None  # over the held-out sources
    off_calibration: Divergence | None = None  # over those in `off_calibration`
    by_source: dict[str, Divergence] = field(default_factory=dict)  # of both
    fidelity_failed: bool = False
    fidelity_device: str | None = None
    scores: dict[str, Score | str] = field(default_factory=dict)  # by column; text says why there is none
    changes: dict[str, Change] = field(default_factory=dict)  # by column, against the original
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by column, at the tolerance
    partial: set[str] = field(default_factory=set)  # the columns that rest on only some of their tasks
    answers: dict[str, list[Row]] = field(default_factory=dict)  # by benchmark, each with its verdict if it has one
    settings: dict[str, Any] = field(default_factory=dict)  # of generation
    metrics: dict[str, str] = field(default_factory=dict)  # what each of lm-eval's columns holds
    notes: list[str] = field(default_factory=list)

    @property
    def measured(self) -> dict[str, Score]:
        return {column: score for column, score in self.scores.items() if isinstance(score, Score)}

    @property
    def answer_kl(self) -> Score | None:
        return self.fidelity.answer_kl if self.fidelity else None

    def minus(self, other: "ModelResult") -> Score | None:
        """Return this model's answer KL less the other's."""
        return self.fidelity.minus(other.fidelity) if self.fidelity and other.fidelity else None


def read_model_results(files: RunFiles) -> list[ModelResult]:
    """Return every model's results. The original comes first."""
    model_results = [_model_result(files, model) for model in files.models]
    original, tolerance = model_results[0].measured, files.settings.tolerance
    for result in model_results[1:]:
        pairs = (
            (column, paired_change(original[column], score))
            for column, score in result.measured.items()
            if column in original
        )
        result.changes = {column: change for column, change in pairs if change}
        result.verdicts = {
            column: judge(original.get(column), result.measured.get(column), result.changes.get(column), tolerance)
            for column in result.scores
        }
    return model_results


def by_answer_kl(model_results: list[ModelResult]) -> list[ModelResult]:
    """Return the models that have an answer KL, the closest to the original first."""
    measured = [(kl.value, place) for place, result in enumerate(model_results) if (kl := result.answer_kl)]
    return [model_results[place] for _, place in sorted(measured)]


def all_columns(model_results: list[ModelResult]) -> list[str]:
    return list(dict.fromkeys(column for result in model_results for column in result.scores))


def _model_result(files: RunFiles, model: ModelFiles) -> ModelResult:
    subject = model.subject
    result, variant = ModelResult(subject), subject.variant
    sizes = dict(files.model.layout)
    if subject.method != "baseline":
        sizes = read_record(model.record) if model.record.exists() else {}
    if sizes and variant:
        result.checkpoint = model.record.parent.relative_to(files.results).as_posix()
        container = variant.stored_as.container
        folder, layout = model.record.parent, files.model.layout
        serving = container.placed(files.serving, folder, sizes)
        result.serving = container.serving_commands(folder, sizes, layout, serving)
        on_any_host = serving.model_copy(update={"gpu_bytes": 0, "gpu_share": None})
        result.card_commands = list(container.serving_commands(Path(), sizes, layout, on_any_host).values())
    if sizes:
        result.parameters, result.size_gb = sizes["parameters"], sizes["size_bytes"] / 1e9
    else:
        result.notes.append("no checkpoint was written" if variant else "the model could not be read")
    if variant and (fit_gb := files.settings.fit_gb) and (result.size_gb or 0) > fit_gb:
        result.notes.append(f"larger than predicted, and than fit_gb={fit_gb:g}")
    if variant and not variant.is_smaller:
        result.notes.append(
            f"not smaller: merge_keep_router leaves {variant.experts} slots for {variant.groups} groups"
        )
    if model.fidelity:
        _add_fidelity(result, files, model.fidelity)
    for name, benchmark in model.benchmarks.items():
        _add_benchmark(result, files, name, benchmark)
    _add_harness(result, model.harness)
    return result


def _add_fidelity(result: ModelResult, files: RunFiles, path: Path) -> None:
    if not path.exists():
        result.fidelity_failed = True
        return
    record = read_tensor_record(path)
    if "reason" in record:
        result.notes.append(f"no fidelity: {record['reason']}")
        return
    result.fidelity_device = f"{record['device']}, {record['dtype']}"
    result.by_source = {sample.label: Divergence.load(path, [sample.key]) for sample in files.heldout}
    result.fidelity = Divergence.load(path, [sample.key for sample in files.heldout if not sample.is_off_calibration])
    if keys := [sample.key for sample in files.heldout if sample.is_off_calibration]:
        result.off_calibration = Divergence.load(path, keys)
    cells = result.fidelity.cells()
    if not result.answer_kl:
        result.notes.append("no answer_kl: the held-out text has no assistant's turn")
    elif (rows := cells["answer_rows"]) < (FEWEST_TO_CHOOSE_BY if files.settings.fit_gb else _FEW_ROWS):
        result.notes.append(f"answer_kl rests on {rows} row(s): name more in `heldout`")
    if cells["tool_calls"] and not cells["tool_calls_compared"]:
        result.notes.append(f"the original reproduces none of the {cells['tool_calls']} held-out tool calls")


def _add_benchmark(result: ModelResult, files: RunFiles, name: str, benchmark: BenchmarkFiles) -> None:
    samples = files.settings.samples
    columns = {
        f"{column}_pass@{k}" if k > 1 else column: (tests, k)
        for column, tests in score_columns(name).items()
        for k in sorted({1, samples, *(k for k in _USUAL_K if k < samples)})
    }
    result.scores |= dict.fromkeys(columns, FAILED)
    if not benchmark.answers.exists():
        return
    answers = read_records(benchmark.answers)
    for answer in answers:
        answer["looping"] = ends_in_a_loop(answer["code"]) if answer["cut_off"] else False
    result.answers[name] = answers
    if not benchmark.grades.exists():
        result.scores |= dict.fromkeys(columns, FAILED if files.can_grade else AWAITS_SANDBOX)
        return
    record = read_record(benchmark.grades)
    for answer, verdict in zip(answers, record["verdicts"], strict=True):
        answer |= verdict
    tasks = [list(task) for _, task in groupby(answers, lambda answer: answer["task_id"])]
    for column, (tests, k) in columns.items():
        passes = (sum(answer[tests] == "pass" for answer in task) for task in tasks)
        result.scores[column] = Score.of_tasks([pass_at(k, samples, passed) for passed in passes])
    result.settings = result.settings or record["settings"]
    if len(tasks) < record["tasks_in_benchmark"]:
        result.partial |= columns.keys()
        result.notes.append(f"{name}: partial, the first {len(tasks)} of {record['tasks_in_benchmark']} tasks")
    if cut_off := sum(answer["cut_off"] for answer in answers):
        looping = sum(answer["looping"] for answer in answers)
        result.notes.append(f"{name}: {cut_off} cut off at max_new_tokens, {looping} of them looping")
    if samples > 1 and all(len({answer["code"] for answer in task}) == 1 for task in tasks):
        result.notes.append(f"{name}: each task's samples are all the same, so `temperature` had no effect")


def _add_harness(result: ModelResult, score_files: dict[str, Path]) -> None:
    scores: dict[str, Score | str] = {}
    for name, path in score_files.items():
        if not path.exists():
            scores[harness_column(name)] = FAILED
            continue
        for title, task in read_record(path)["scores"].items():
            column, outcomes = harness_column(title), task["outcomes"]
            if outcomes:
                scores[column] = Score.of_tasks(outcomes, task.get("chance", 0))
            else:
                scores[column] = Score.of_estimate(task["value"], task["stderr"])
            result.metrics[column] = _how_scored(task)
            if task.get("lacks_template"):
                result.notes.append(f"{title}: this model has no chat template, so its prompts are plain")
            if task["tasks"] < task["tasks_in_benchmark"]:
                result.partial |= {column, HARNESS_MEAN}
                result.notes.append(f"{title}: partial, {task['tasks']} of {task['tasks_in_benchmark']} tasks")
    shares = [score for score in scores.values() if isinstance(score, Score) and score.outcomes]
    if len(shares) == len(scores) > 1:
        scores[HARNESS_MEAN] = Score.mean_of(shares)
    result.scores |= scores


def _how_scored(task: Row) -> str:
    options = task.get("options", {})
    parts = [
        task["metric"],
        task["filter"] if task.get("filter", "none") != "none" else "",
        f"{task['shots']}-shot",
        "in the chat template" if options.get("chat_template") and not task.get("lacks_template") else "",
        "thinking" if options.get("thinking") else "",
        *(f"{name}={value}" for name, value in options.get("generation", {}).items()),
        f"on the {task['split']} split" if task["split"] else "",
    ]
    return ", ".join(filter(None, parts))


def harness_column(task: str) -> str:
    """Return a task's column, with a prefix where a user's task is named like one of Winnow's columns."""
    return f"lm_eval_{task}" if task in _OWN_COLUMNS else task


def ends_in_a_loop(text: str) -> bool:
    """Return whether the text ends in repeats. That is how a damaged model usually fails.

    All numbers are treated as equal, since a loop often counts.
    """
    tail = re.sub(r"\d+", "0", text[-2 * _LEAST_REPEATS * _LONGEST_PERIOD :])
    for period in range(1, min(_LONGEST_PERIOD, len(tail) // _LEAST_REPEATS) + 1):
        length = max(_LEAST_LENGTH, _LEAST_REPEATS * period)
        if length <= len(tail) and tail[period - length :] == tail[-length:-period]:
            return True
    return False
