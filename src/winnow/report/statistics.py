"""Scores with 95% intervals, and paired tests between two models on the same tasks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Self

import numpy as np
from scipy import optimize, stats

_LEVEL = 0.05
_Z = NormalDist().inv_cdf(1 - _LEVEL / 2)


def pass_at(k: int, samples: int, passed: int) -> float:
    """Return the chance that k of the samples hold a pass, which is unbiased (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k) if k > 1 else passed / samples


def _wilson_interval(share: float, trials: float) -> tuple[float, float]:
    centre = trials * share + _Z**2 / 2
    half = _Z * math.sqrt(trials * share * (1 - share) + _Z**2 / 4)
    low, high = ((centre + sign * half) / (trials + _Z**2) for sign in (-1, 1))
    return min(share, max(0.0, low)), max(share, min(1.0, high))


@dataclass(frozen=True)
class Score:
    value: float
    low: float | None = None
    high: float | None = None
    outcomes: tuple[np.ndarray, ...] = ()  # of each task, from 0 to 1. A mean of benchmarks has an array for each.
    chance: float = 0  # what guessing scores

    @classmethod
    def of_tasks(cls, outcomes: Sequence[float], chance: float = 0) -> Self:
        """Return the mean with Wilson's interval, which is a bit wide where an outcome is a share of samples."""
        mean = fmean(outcomes)
        return cls(mean, *_wilson_interval(mean, len(outcomes)), (np.array(outcomes, dtype=float),), chance)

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
        outcomes = tuple(part for score in scores for part in score.outcomes)
        return cls(mean, mean - below, mean + above, outcomes, fmean(score.chance for score in scores))


@dataclass(frozen=True)
class Change:
    """The change from the original's score to another model's."""

    difference: float
    low: float
    high: float
    lost: int  # tasks on which the other model does worse
    gained: int
    p: float


def paired_change(original: Score, other: Score) -> Change | None:
    """Return the change, or None unless both have the outcomes of the same tasks."""
    if not original.outcomes or list(map(len, original.outcomes)) != list(map(len, other.outcomes)):
        return None
    moved = np.concatenate([part[part != 0] / len(part) for part in _differences(original, other)])
    (low, high), p = change_interval(original, other), _p(moved)
    if p >= _LEVEL:  # the exact test is the more cautious of the two
        low, high = min(low, 0), max(high, 0)
    return Change(other.value - original.value, low, high, int((moved < 0).sum()), int((moved > 0).sum()), p)


def change_interval(original: Score, other: Score, scale: float = 1) -> tuple[float, float]:
    """Return the paired interval of the change, as it would be with `scale` times as many such tasks."""
    parts = _differences(original, other)
    moments = [(scale * len(part), scale * float(part.sum()), scale * float((part**2).sum())) for part in parts]
    # Agresti and Min (2005): as if half a task more had been lost, gained, kept and missed, by the largest step seen.
    step = max(float(abs(part).max()) for part in parts) or 1
    centre = fmean(total / (count + 2) for count, total, _ in moments)
    spreads = ((squares + step**2 - total**2 / (count + 2)) / (count + 2) ** 2 for count, total, squares in moments)
    half = _Z * math.sqrt(sum(spreads)) / len(parts)
    # That allows too little for losses where few were seen, and a model would be called kept too often.
    below = math.hypot(*(total / count - _tango_low(count, total, squares) for count, total, squares in moments))
    return max(-1, min(centre - half, other.value - original.value - below / len(parts))), min(1, centre + half)


def _differences(original: Score, other: Score) -> list[np.ndarray]:
    return [after - before for before, after in zip(original.outcomes, other.outcomes, strict=True)]


def _tango_low(count: float, total: float, squares: float) -> float:
    """Return the low end of Tango's score interval (1998), from the sum of the tasks' changes and of their squares."""
    moved = max(squares, abs(total))
    gained, lost = (moved + total) / 2, (moved - total) / 2

    def excess(change: float) -> float:
        linear = change * (2 * count - gained + lost) - moved
        root = math.sqrt(max(0, linear**2 + 8 * count * lost * change * (1 - change)))
        variance = count * ((root - linear) / (2 * count) + change * (1 - change))
        return total - count * change - _Z * math.sqrt(max(0, variance))

    least, most = -1.0, total / count - 1e-9
    return optimize.brentq(excess, least, most) if most > least and excess(most) < 0 else max(least, most)


def _p(moved: np.ndarray) -> float:
    """Return how often random signs give a sum as far from 0. With steps of one size, that is McNemar's test."""
    if not len(moved):
        return 1.0
    if np.allclose(abs(moved), abs(moved[0]), atol=0):
        return float(stats.binomtest(int((moved < 0).sum()), len(moved)).pvalue)
    return float(stats.permutation_test((moved,), np.sum, permutation_type="samples", batch=500, rng=0).pvalue)
