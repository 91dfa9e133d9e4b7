"""Build the rows of the CSV files."""

from winnow.report.files import RunFiles
from winnow.report.model_results import FAILED, ModelResult, all_columns
from winnow.report.statistics import Score
from winnow.report.tables import Row
from winnow.resolve.run import Subject

FIDELITY_COLUMNS = ["method", "ratio", "source", "tokens", "kl", "top1_agreement"]
ANSWER_COLUMNS = [
    *("model", "method", "ratio", "benchmark", "task_id", "sample"),
    *("base", "plus", "reason", "detail", "new_tokens", "cut_off", "looping"),
]

_SETTINGS = ("prompt", "thinking", "temperature", "top_p", "samples", "max_new_tokens")


def summary_rows(files: RunFiles, model_results: list[ModelResult]) -> list[Row]:
    columns = all_columns(model_results)
    return [
        {
            **_model(files, result),
            **{column: _value(result.scores.get(column)) for column in columns},
            "checkpoint": result.checkpoint,
            "notes": "; ".join(result.notes),
            **{name: cell for column in columns for name, cell in _statistics(result, column).items()},
            **{name: cell for scored in files.run.benchmarks for name, cell in _breakdowns(result, scored).items()},
            **{name: result.settings.get(name) for name in _SETTINGS if files.run.benchmarks},
        }
        for result in model_results
    ]


def fidelity_rows(model_results: list[ModelResult]) -> list[Row]:
    return [_identity(result.subject) | source for result in model_results for source in result.fidelity]


def answer_rows(model_results: list[ModelResult]) -> list[Row]:
    return [
        _identity(result.subject) | {"benchmark": benchmark} | answer
        for result in model_results
        for benchmark, answers in result.answers.items()
        for answer in answers
    ]


def _identity(subject: Subject) -> Row:
    ratio = subject.variant.ratio if subject.variant else 0.0 if subject.method == "baseline" else None
    return {"model": subject.name, "method": subject.method, "ratio": ratio}


def _model(files: RunFiles, result: ModelResult) -> Row:
    subject, most = result.subject, files.run.model.layout.experts
    experts = subject.variant.experts if subject.variant else most if subject.method == "baseline" else None
    fidelity: Row = {"kl": 0.0, "top1_agreement": 1.0}  # the original's, by definition
    if not files.heldout or subject.method == "compare":
        fidelity = dict.fromkeys(fidelity)
    elif subject.variant:
        fidelity = {name: result.overall(name) if result.fidelity else FAILED for name in fidelity}
    return {
        **_identity(subject),
        "experts": experts,
        "ratio_reached": 1 - experts / most if experts else None,
        "parameters": result.parameters,
        "size_gb": result.size_gb,
        **fidelity,
    }


def _value(score: Score | str | None) -> float | str | None:
    return score.value if isinstance(score, Score) else score


def _statistics(result: ModelResult, column: str) -> Row:
    score, change = result.measured.get(column), result.changes.get(column)
    return {
        **{f"{column}_{name}": getattr(score, name, None) for name in ("low", "high")},
        **{f"{column}_{name}": getattr(change, name, None) for name in ("lost", "gained", "p", "verdict")},
    }


def _breakdowns(result: ModelResult, benchmark: str) -> Row:
    answers = result.answers.get(benchmark)
    return {
        f"{benchmark}_{name}": sum(answer[name] for answer in answers) if answers else None
        for name in ("cut_off", "looping")
    }
