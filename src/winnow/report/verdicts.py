"""Judge each score against the loss that the user accepts."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

from winnow.report.statistics import Change, Score, change_interval

NO_SCORE, NO_BASELINE = "it has no score", "the original has no score"
UNPAIRED, TOO_LOW = (
    "it is no share of tasks, and so has no paired interval",
    "the original scores too low to show a loss",
)
TOO_CLOSE = "its loss is about equal to the tolerance"

_MOST_TASKS = 1_000_000


@dataclass(frozen=True)
class Verdict:
    name: Literal["kept", "worse", "inconclusive"]
    tasks_needed: int | None = None  # in all, if further tasks went as these did
    obstacle: str | None = None  # why no number of tasks would settle it


def judge(original: Score | None, other: Score | None, change: Change | None, tolerance: float) -> Verdict:
    if original is None or other is None:
        return Verdict("inconclusive", obstacle=NO_BASELINE if other else NO_SCORE)
    if change is None:
        return Verdict("inconclusive", obstacle=UNPAIRED)
    if change.high < -tolerance:
        return Verdict("worse")
    if original.value - original.chance <= tolerance + 1e-9:  # then a model that does not work at all would pass
        return Verdict("inconclusive", obstacle=TOO_LOW)
    if change.low >= -tolerance:
        return Verdict("kept")
    tasks = sum(map(len, original.outcomes))

    def settles(count: int) -> bool:
        low, high = change_interval(original, other, count / tasks)
        return low >= -tolerance or high < -tolerance

    if not settles(_MOST_TASKS):
        return Verdict("inconclusive", obstacle=TOO_CLOSE)
    return Verdict("inconclusive", bisect_left(range(_MOST_TASKS), True, lo=tasks + 1, key=settles))
