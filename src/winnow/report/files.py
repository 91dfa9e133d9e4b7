"""Where the report finds a run's results. Any of these files may be missing, if its job failed."""

from dataclasses import dataclass
from pathlib import Path

from winnow.evaluate.subjects import Subject
from winnow.run.config.settings import Settings
from winnow.run.resolve.run import Run

TABLES = (
    *("summary.csv", "summary.md", "report.html", "runs.csv", "answers.csv"),
    *("fidelity.csv", "comparisons.csv", "experts.csv", "provenance.csv"),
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


@dataclass(frozen=True)
class RunFiles:
    results: Path
    run: Run
    settings: Settings
    models: list[ModelFiles]  # the original comes first
    samples: list[SampleFiles]
    statistics: dict[str, Path]  # by calibration source
    history_key: str  # this run's name in runs.csv
    history_pattern: str  # of each finished run's record, with `{key}` for that name

    @property
    def heldout(self) -> list[SampleFiles]:
        return [sample for sample in self.samples if not sample.is_calibration]
