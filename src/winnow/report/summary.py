"""The rows of the CSV files."""

from winnow.pipeline.artifacts import Artifacts
from winnow.pipeline.subjects import Subject
from winnow.report.standings import FAILED, Standing, all_columns
from winnow.report.statistics import Score
from winnow.report.tables import Row

FIDELITY_COLUMNS = ["method", "ratio", "source", "tokens", "kl", "top1_agreement"]
ANSWER_COLUMNS = [
    *("model", "method", "ratio", "benchmark", "task_id", "sample"),
    *("base", "plus", "reason", "detail", "new_tokens", "cut_off", "looping"),
]

_SETTINGS = ("prompt", "thinking", "temperature", "top_p", "samples", "max_new_tokens")


def summary_rows(artifacts: Artifacts, standings: list[Standing]) -> list[Row]:
    columns = all_columns(standings)
    return [
        {
            **_model(artifacts, standing),
            **{column: _value(standing.scores.get(column)) for column in columns},
            "checkpoint": _checkpoint(artifacts, standing.subject),
            "notes": "; ".join(standing.notes),
            **{name: cell for column in columns for name, cell in _statistics(standing, column).items()},
            **{name: cell for own in artifacts.run.benchmarks for name, cell in _breakdowns(standing, own).items()},
            **{name: standing.settings.get(name) for name in _SETTINGS if artifacts.run.benchmarks},
        }
        for standing in standings
    ]


def fidelity_rows(standings: list[Standing]) -> list[Row]:
    return [_identity(standing.subject) | source for standing in standings for source in standing.fidelity]


def answer_rows(standings: list[Standing]) -> list[Row]:
    return [
        _identity(standing.subject) | {"benchmark": benchmark} | answer
        for standing in standings
        for benchmark, answers in standing.answers.items()
        for answer in answers
    ]


def _identity(subject: Subject) -> Row:
    ratio = subject.variant.ratio if subject.variant else 0.0 if subject.method == "baseline" else None
    return {"model": subject.name, "method": subject.method, "ratio": ratio}


def _model(artifacts: Artifacts, standing: Standing) -> Row:
    subject, most = standing.subject, artifacts.run.model.layout.experts
    experts = subject.variant.experts if subject.variant else most if subject.method == "baseline" else None
    fidelity: Row = {"kl": 0.0, "top1_agreement": 1.0}  # the original's, by definition
    if not artifacts.settings.fidelity or subject.method == "compare":
        fidelity = dict.fromkeys(fidelity)
    elif subject.variant:
        fidelity = {name: standing.overall(name) if standing.fidelity else FAILED for name in fidelity}
    return {
        **_identity(subject),
        "experts": experts,
        "ratio_reached": experts and 1 - experts / most,
        "parameters": standing.parameters,
        "size_gb": standing.size_gb,
        **fidelity,
    }


def _checkpoint(artifacts: Artifacts, subject: Subject) -> str | None:
    record = artifacts.path(*subject.source)
    return record.parent.relative_to(artifacts.results).as_posix() if subject.variant and record.exists() else None


def _value(score: Score | str | None) -> float | str | None:
    return score.value if isinstance(score, Score) else score


def _statistics(standing: Standing, column: str) -> Row:
    score, change = standing.measured.get(column), standing.changes.get(column)
    return {
        **{f"{column}_{name}": getattr(score, name, None) for name in ("low", "high")},
        **{f"{column}_{name}": getattr(change, name, None) for name in ("lost", "gained", "p", "verdict")},
    }


def _breakdowns(standing: Standing, benchmark: str) -> Row:
    answers = standing.answers.get(benchmark)
    return {f"{benchmark}_{name}": answers and sum(own[name] for own in answers) for name in ("cut_off", "looping")}
