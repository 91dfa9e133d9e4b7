"""Build the rows of the CSV files."""

from itertools import combinations

from winnow.data.kinds import Kind
from winnow.evaluate.subjects import Subject
from winnow.report.advice import by_budget, recommended
from winnow.report.fidelity import PLAIN_COLUMNS, score_cells
from winnow.report.files import RunFiles
from winnow.report.model_results import FAILED, ModelResult, all_columns, by_answer_kl
from winnow.report.statistics import Score
from winnow.report.tables import Row

FIDELITY_COLUMNS = [
    *("model", "method", "ratio", "format", "size_gb", "source", "use", "tokens", "kl", "kl_p999", "top1_agreement"),
    *PLAIN_COLUMNS,
    *("answer_kl", "answer_kl_low", "answer_kl_high", "answer_kl_p99", "answer_tokens", "answer_rows"),
    *(f"{kind.name.lower()}_{figure}" for kind in Kind for figure in ("kl", "kl_p99", "tokens")),
    *("tool_calls", "tool_calls_compared"),
    *("tool_calls_reproduced", "tool_calls_reproduced_low", "tool_calls_reproduced_high"),
]
COMPARISON_COLUMNS = ["model", "other", "answer_kl_difference", "answer_kl_difference_low", "answer_kl_difference_high"]
ANSWER_COLUMNS = [
    *("model", "method", "ratio", "format", "size_gb", "benchmark", "task_id", "sample"),
    *("base", "plus", "reason", "detail", "new_tokens", "cut_off", "looping"),
]

_SETTINGS = ("prompt", "thinking", "temperature", "top_p", "samples", "max_new_tokens")


def summary_rows(files: RunFiles, model_results: list[ModelResult]) -> list[Row]:
    columns, best = all_columns(model_results), [recommended(*one) for one in by_budget(files, model_results)]
    return [
        {
            **_identity(result.subject),
            **_size(files, result),
            "recommended": any(result is other for other in best),
            **_fidelity(files, result),
            **{name: cell for column in columns for name, cell in _score(result, column).items()},
            **{name: cell for scored in files.benchmarks for name, cell in _breakdowns(result, scored).items()},
            "tolerance": files.settings.tolerance,
            **{name: result.settings.get(name) for name in _SETTINGS if files.benchmarks},
            "checkpoint": result.checkpoint,
            "notes": "; ".join(result.notes),
        }
        for result in model_results
    ]


def fidelity_rows(files: RunFiles, model_results: list[ModelResult]) -> list[Row]:
    return [
        _identity(result.subject)
        | {"size_gb": result.size_gb, "source": sample.label, "use": sample.use}
        | result.by_source[sample.label].cells()
        | result.by_source[sample.label].plain_cells(sample.lengths())
        for result in model_results
        for sample in files.heldout
        if result.by_source
    ]


def comparison_rows(model_results: list[ModelResult]) -> list[Row]:
    """Return each pair's difference in answer KL. The model that is closer to the original is the `other`."""
    return [
        {"model": further.subject.label, "other": closer.subject.label}
        | score_cells("answer_kl_difference", further.minus(closer))
        for closer, further in combinations(by_answer_kl(model_results), 2)
    ]


def answer_rows(model_results: list[ModelResult]) -> list[Row]:
    return [
        _identity(result.subject) | {"size_gb": result.size_gb, "benchmark": benchmark} | answer
        for result in model_results
        for benchmark, answers in result.answers.items()
        for answer in answers
    ]


def _identity(subject: Subject) -> Row:
    if subject.method == "compare":
        return {"model": subject.name, "method": subject.method, "ratio": None, "format": None}
    ratio = subject.variant.ratio if subject.variant else 0.0
    return {"model": subject.name, "method": subject.method, "ratio": ratio, "format": subject.stored_as.name}


def _size(files: RunFiles, result: ModelResult) -> Row:
    subject, most = result.subject, files.model.layout.experts
    experts = subject.variant.experts if subject.variant else most if subject.method == "baseline" else None
    reached = 1 - experts / most if experts else None
    return {"experts": experts, "ratio_reached": reached, "parameters": result.parameters, "size_gb": result.size_gb}


def _fidelity(files: RunFiles, result: ModelResult) -> Row:
    same, has_other_text = Score(0.0, 0.0, 0.0), any(sample.is_off_calibration for sample in files.heldout)
    originals = {  # by definition
        **score_cells("answer_kl", same),
        **{"answer_kl_p99": 0.0, "kl": 0.0, "kl_p999": 0.0, "top1_agreement": 1.0},
        **score_cells("off_calibration_kl", same if has_other_text else None),
        **score_cells("tool_calls_reproduced", None),
    }
    if result.subject.method == "baseline" and files.heldout:
        return originals
    cells = result.fidelity.cells() if result.fidelity else {}
    cells |= score_cells("off_calibration_kl", result.off_calibration.answer_kl if result.off_calibration else None)
    return {name: FAILED if result.fidelity_failed else cells.get(name) for name in originals}


def _score(result: ModelResult, column: str) -> Row:
    """Return a score with its interval, its verdict, and the change from the original's that this rests on."""
    score, change, verdict = result.measured.get(column), result.changes.get(column), result.verdicts.get(column)
    return {
        **score_cells(column, score),
        column: score.value if score else result.scores.get(column),
        f"{column}_verdict": verdict.name if verdict else None,
        **score_cells(f"{column}_change", Score(change.difference, change.low, change.high) if change else None),
        **{f"{column}_{name}": getattr(change, name, None) for name in ("lost", "gained", "p")},
        f"{column}_tasks_needed": verdict.tasks_needed if verdict else None,
    }


def _breakdowns(result: ModelResult, benchmark: str) -> Row:
    answers = result.answers.get(benchmark)
    return {
        f"{benchmark}_{name}": sum(answer[name] for answer in answers) if answers else None
        for name in ("cut_off", "looping")
    }
