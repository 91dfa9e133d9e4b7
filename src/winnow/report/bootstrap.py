"""95% intervals for a mean over tokens or calls, where only whole rows of the data are independent."""

import math

import numpy as np
from scipy import stats

from winnow.report.statistics import Score

_RESAMPLES = 2000
_TAILS = (0.025, 0.975)
_MOST_LOG_FACTOR = math.log(10)  # from a mean to an end of its interval; two or three rows would give millions


def mean_over_rows(sums: np.ndarray, counts: np.ndarray, sources: np.ndarray, is_positive: bool = False) -> Score:
    """Return Σ sums / Σ counts, for arrays with an entry per row. Rows are resampled within their source.

    The bootstrap is studentised, since a few rows hold much of the divergence and plain percentiles then cover too
    little. One far row can send it anywhere, so it is kept within the rows' range. The interval is never narrower than
    Student's. Both are on a log scale for a mean that `is_positive`, since rare large rows are often missed.
    """
    mean, rows = float(sums.sum() / counts.sum()), len(sums)
    if rows < 2:
        return Score(mean)
    strata = [np.flatnonzero(sources == source) for source in np.unique(sources)]
    strata = strata if min(map(len, strata)) > 1 else [np.arange(rows)]
    generator = np.random.default_rng(0)
    (error,) = _ratios(sums, counts, [stratum[None] for stratum in strata])[1]
    means, errors = _ratios(sums, counts, [generator.choice(stratum, (_RESAMPLES, len(stratum))) for stratum in strata])
    varies = errors > 1e-9 * error  # a resample of one row has no spread
    pivots = np.quantile((means - mean)[varies] / errors[varies], _TAILS) if varies.any() else np.zeros(2)
    student = stats.t.ppf(_TAILS[1], max(1, _effective_rows(counts) - len(strata)))

    def end(errors_away: float) -> float:
        if not is_positive or mean <= 0:
            return float(mean + errors_away * error)
        return mean * math.exp(np.clip(errors_away * error / mean, -_MOST_LOG_FACTOR, _MOST_LOG_FACTOR))

    least, most = float(min(sums / counts)), float(max(sums / counts))
    return Score(mean, min(max(end(-pivots[1]), least), end(-student)), max(min(end(-pivots[0]), most), end(student)))


def share_over_rows(successes: np.ndarray, counts: np.ndarray) -> Score:
    """Return Σ successes / Σ counts. Its interval is exact for as many independent trials as the rows are worth.

    That is the method of Korn and Graubard (1998).
    """
    share, rows = float(successes.sum() / counts.sum()), len(counts)
    trials = _effective_rows(counts)  # if the calls of a row all went one way
    if rows > 1 and 0 < share < 1:
        (error,) = _ratios(successes, counts, [np.arange(rows)[None]])[1]
        shrinkage = (stats.t.ppf(_TAILS[1], counts.sum() - 1) / stats.t.ppf(_TAILS[1], rows - 1)) ** 2
        trials = min(float(counts.sum()), shrinkage * share * (1 - share) / max(error**2, 1e-12))
    passed, failed = share * trials, (1 - share) * trials
    low = stats.beta.ppf(_TAILS[0], passed, failed + 1) if passed else 0
    return Score(share, float(low), float(stats.beta.ppf(_TAILS[1], passed + 1, failed) if failed else 1))


def _effective_rows(counts: np.ndarray) -> float:
    """Return how many rows of one length would say as much."""
    return float(counts.sum() ** 2 / (counts**2).sum())


def _ratios(sums: np.ndarray, counts: np.ndarray, draws: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each resample's ratio and its jackknife error. `draws` has [resamples, rows] indices for each stratum."""
    totals = np.sum([counts[draw].sum(1) for draw in draws], 0)
    means = np.sum([sums[draw].sum(1) for draw in draws], 0) / totals
    shifts = ((sums[draw] - means[:, None] * counts[draw]) / (totals[:, None] - counts[draw]) for draw in draws)
    return means, np.sqrt(np.sum([shift.shape[1] * shift.var(1, ddof=1) for shift in shifts], 0))
