"""Scores with 95% intervals, and paired tests between two models on the same tasks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Self

import numpy as np
from scipy import stats

_LEVEL = 0.05
_Z = NormalDist().inv_cdf(1 - _LEVEL / 2)

WITHIN_NOISE = "within noise"


def pass_at(k: int, samples: int, passed: int) -> float:
    """Return the chance that k of the samples hold a pass, which is unbiased (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k) if k > 1 else passed / samples


@dataclass(frozen=True)
class Score:
    value: float
    low: float | None = None
    high: float | None = None
    outcomes: tuple[np.ndarray, ...] = ()  # of each task, from 0 to 1. A mean of benchmarks has an array for each.

    @classmethod
    def of_tasks(cls, outcomes: Sequence[float]) -> Self:
        """Return the mean with Wilson's interval, which is a bit wide where an outcome is a share of samples."""
        count, mean = len(outcomes), fmean(outcomes)
        centre = count * mean + _Z**2 / 2
        half = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4)
        low, high = ((centre + sign * half) / (count + _Z**2) for sign in (-1, 1))
        return cls(mean, min(mean, max(0.0, low)), max(mean, min(1.0, high)), (np.array(outcomes, dtype=float),))

    @classmethod
    def of_estimate(cls, value: float, standard_error: float | None) -> Self:
        if standard_error is None:
            return cls(value)
        return cls(value, value - _Z * standard_error, value + _Z * standard_error)

    @classmethod
    def mean_of(cls, scores: Sequence[Self]) -> Self:
        """Return the mean of scores. Each side of its interval adds in squares (Zou and Donner, 2008)."""
        mean = fmean(score.value for score in scores)
        below = math.hypot(*(score.value - (score.low or 0) for score in scores)) / len(scores)
        above = math.hypot(*((score.high or 1) - score.value for score in scores)) / len(scores)
        return cls(mean, mean - below, mean + above, tuple(part for score in scores for part in score.outcomes))


@dataclass(frozen=True)
class Change:
    """The change from the original's score to another model's."""

    difference: float
    low: float
    high: float
    lost: int  # tasks on which the other model does worse
    gained: int
    p: float

    @property
    def verdict(self) -> str:
        return WITHIN_NOISE if self.p >= _LEVEL else "worse" if self.difference < 0 else "better"


def paired_change(original: Score, other: Score) -> Change | None:
    """Return the change, or None unless both have the outcomes of the same tasks."""
    if not original.outcomes or list(map(len, original.outcomes)) != list(map(len, other.outcomes)):
        return None
    parts = [after - before for before, after in zip(original.outcomes, other.outcomes, strict=True)]
    moved = np.concatenate([part[part != 0] / len(part) for part in parts])
    # Agresti and Min (2005): as if half a task more had been lost, gained, kept and missed, by the largest step seen.
    step = max(abs(part).max() for part in parts) or 1
    centre = fmean(part.sum() / (len(part) + 2) for part in parts)
    spreads = (((part**2).sum() + step**2 - part.sum() ** 2 / (len(part) + 2), len(part) + 2) for part in parts)
    half = _Z * math.sqrt(sum(spread / count**2 for spread, count in spreads)) / len(parts)
    low, high, p = max(-1, centre - half), min(1, centre + half), _p(moved)
    if p >= _LEVEL:  # the exact test is the more cautious of the two
        low, high = min(low, 0), max(high, 0)
    return Change(other.value - original.value, low, high, int((moved < 0).sum()), int((moved > 0).sum()), p)


def _p(moved: np.ndarray) -> float:
    """Return how often random signs give a sum as far from 0. With steps of one size, that is McNemar's test."""
    if not len(moved):
        return 1.0
    if np.allclose(abs(moved), abs(moved[0]), atol=0):
        return float(stats.binomtest(int((moved < 0).sum()), len(moved)).pvalue)
    return float(stats.permutation_test((moved,), np.sum, permutation_type="samples", batch=500, rng=0).pvalue)
