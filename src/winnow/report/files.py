"""Where the report finds a run's results. Any of these files may be missing, if its job failed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors import safe_open

from winnow.data.sources.spec import Source
from winnow.evaluate.subjects import Subject, Variant
from winnow.model.resolved import Original
from winnow.quantise.containers.base import Serving
from winnow.report.public_names import public_names

FEWEST_TO_CHOOSE_BY = 20  # held-out rows of all sources together, where their KL chooses among a budget's candidates
ENDING = "runs/latest.ending"  # what a run prints last, and its best checkpoints
TABLES = (
    *("summary.csv", "summary.md", "report.html", "runs.csv", "answers.csv"),
    *("fidelity.csv", "comparisons.csv", "experts.csv", "provenance.csv", ENDING),
)


@dataclass(frozen=True)
class SampleFiles:
    label: str  # of its source
    key: str
    tokens: Path
    is_calibration: bool  # and otherwise it is held out
    is_off_calibration: bool = False
    left_out: tuple[str, ...] = ()  # warnings that name the files of its source that were not read

    @property
    def use(self) -> str:
        return "calibration" if self.is_calibration else "off calibration" if self.is_off_calibration else "held out"

    def lengths(self) -> list[int]:
        """Return how many tokens each sequence has."""
        with safe_open(self.tokens, "numpy") as file:
            return file.get_tensor("attention_mask").sum(1).tolist()


@dataclass(frozen=True)
class BenchmarkFiles:
    answers: Path
    grades: Path


@dataclass(frozen=True)
class ModelFiles:
    subject: Subject
    record: Path  # for a smaller model, its checkpoint's winnow.json
    plan: Path | None
    fidelity: Path | None
    benchmarks: dict[str, BenchmarkFiles]
    harness: dict[str, Path]  # by entry of lm_eval_tasks


class ReportSettings(BaseModel, frozen=True):
    """The config keys that verdicts and advice follow, and all keys as the tables show them."""

    heldout: str | None
    decontaminate: list[str] | None
    fit_gb: float | None  # the largest budget, also where it was worked out from the memory
    runtime: str
    tolerance: float
    baseline: bool
    limit: int | None
    samples: int

    values: dict[str, Any]  # of every key, without secrets
    chosen: list[str]  # the keys that differ from their defaults


@dataclass(frozen=True)
class RunFiles:
    results: Path
    model: Original
    settings: ReportSettings
    models: list[ModelFiles]  # the original comes first
    samples: list[SampleFiles]
    sources: list[Source]  # of each sample
    statistics: dict[str, Path]  # by calibration source
    importance: Path | None  # the original's matrix
    benchmarks: dict[str, str]  # name -> its task file's name
    can_grade: bool
    budgets: dict[float, list[Variant]]
    serving: Serving
    notices: list[str]
    command: list[str]  # that started the run

    @property
    def heldout(self) -> list[SampleFiles]:
        return [sample for sample in self.samples if not sample.is_calibration]

    @property
    def heldout_names(self) -> dict[str, str]:
        """What each held-out source is called, by its label: a local one without its folders."""
        return self._names(self.heldout)

    @property
    def calibration_names(self) -> dict[str, str]:
        return self._names([sample for sample in self.samples if sample.is_calibration])

    @property
    def variants(self) -> list[Variant]:
        return [model.subject.variant for model in self.models if model.subject.variant]

    def _names(self, samples: list[SampleFiles]) -> dict[str, str]:
        is_local = {source.spec.label: source.kind == "local" for source in self.sources}
        return public_names({sample.label: is_local[sample.label] for sample in samples})
