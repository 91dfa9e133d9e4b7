"""Mark the scores whose tasks the user let into calibration."""

from winnow.evaluate.code.benchmarks import RELEASES
from winnow.report.files import RunFiles
from winnow.report.model_results import HARNESS_MEAN, ModelResult

MARK = "calibration may hold its tasks (decontaminate is off for it)"


def exposed_columns(files: RunFiles, result: ModelResult) -> list[str]:
    """Return a smaller model's score columns whose tasks were not kept out of its calibration."""
    chosen = files.settings.decontaminate
    if chosen is None or not result.subject.variant:
        return []
    harness = () if chosen else (*result.metrics, HARNESS_MEAN)
    benchmarks = RELEASES.keys() - set(chosen)
    return [
        column
        for column in result.measured
        if column in harness or (column not in result.metrics and column.partition("_")[0] in benchmarks)
    ]


def add_marks(files: RunFiles, model_results: list[ModelResult]) -> None:
    for result in model_results:
        if columns := exposed_columns(files, result):
            result.notes.append(f"{', '.join(columns)}: {MARK}")
