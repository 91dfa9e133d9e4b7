"""Verdicts and intervals, checked by simulation."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import optimize, stats

from winnow.report.advice import advice, recommended
from winnow.report.bootstrap import mean_over_rows, share_over_rows
from winnow.report.model_results import ModelResult
from winnow.report.statistics import Score, change_interval, paired_change
from winnow.report.verdicts import judge

import tiny

FILES = SimpleNamespace(settings=tiny.settings(limit=5), run=SimpleNamespace(benchmarks={}))


def scores(kept, lost, gained, missed, chance=0):
    before = Score.of_tasks([1] * (kept + lost) + [0] * (gained + missed), chance)
    return before, Score.of_tasks([1] * kept + [0] * lost + [1] * gained + [0] * missed)


def verdict(original, other, tolerance=0.05):
    return judge(original, other, paired_change(original, other), tolerance)


@pytest.mark.parametrize(
    ("counts", "name"),
    [
        ((5, 0, 0, 0), "inconclusive"),
        ((0, 5, 0, 0), "inconclusive"),
        ((300, 3, 3, 94), "kept"),
        ((20, 30, 0, 50), "worse"),
    ],
)
def test_a_verdict_follows_the_interval(counts, name):
    assert verdict(*scores(*counts)).name == name


@pytest.mark.parametrize("counts", [(10, 0, 0, 10), (50, 4, 3, 43), (10, 3, 0, 7)])
def test_as_many_tasks_as_are_needed_settle_it(counts):
    times = verdict(*scores(*counts)).tasks_needed / sum(counts)
    too_few, enough = (verdict(*scores(*np.multiply(counts, n))).name for n in (int(times), int(times) + 1))
    assert too_few == "inconclusive" != enough


def test_the_low_end_is_where_the_likelihoods_score_test_rejects():
    lost, gained, tasks = 9, 2, 60
    low, _ = change_interval(*scores(30, lost, gained, 19))

    def unlikeliness(loss):  # of the counts, where tasks are gained `low` more often than they are lost
        return -stats.multinomial.logpmf([lost, gained, 49], tasks, [loss, loss + low, 1 - 2 * loss - low])

    loss = optimize.minimize_scalar(unlikeliness, bounds=(-low, (1 - low) / 2), options={"xatol": 1e-9}).x
    assert (gained - lost - tasks * low) / (tasks * (2 * loss + low - low**2)) ** 0.5 == pytest.approx(1.96, abs=1e-3)


@pytest.mark.parametrize("tasks", [20, 40, 73, 100, 164, 378])
@pytest.mark.parametrize(("tolerance", "gains"), [(0.05, 0), (0.05, 0.04), (0.02, 0), (0.1, 0.02)])
def test_a_loss_just_beyond_the_tolerance_is_seldom_called_kept(tasks, tolerance, gains):
    shares = [0.5, gains + tolerance, gains, 0.5 - 2 * gains - tolerance]
    counts, times = np.unique(
        np.random.default_rng(0).multinomial(tasks, shares, 2000)[:, 1:3], axis=0, return_counts=True
    )
    lows = [change_interval(*scores(tasks - sum(pair), *pair, 0))[0] for pair in counts]
    assert times[np.array(lows) >= -tolerance].sum() / 2000 < 0.05


def run(*models):
    """Return the results of models that are each a name, a size and the scores of the original and of that model."""
    results = [ModelResult(SimpleNamespace(label="original", variant=None), size_gb=4)]
    for name, size, *pairs in models:
        result = ModelResult(SimpleNamespace(label=name, variant=None), size_gb=size, partial={"score0"})
        result.verdicts = {f"score{n}": verdict(*pair) for n, pair in enumerate(pairs)}
        result.changes = {f"score{n}": change for n, pair in enumerate(pairs) if (change := paired_change(*pair))}
        results.append(result)
    return results


@pytest.mark.parametrize("passes", [0, 0.03, 0.06, 0.3, 1])
def test_a_dead_model_is_not_recommended_at_any_limit(passes):
    for limit in (*range(1, 30), 73, 164, 378, 5000):
        lost = round(passes * limit)
        assert not recommended(FILES, run(("dead", 1, scores(0, lost, 0, limit - lost))))


def test_a_model_that_guesses_is_not_kept_where_the_original_guesses_too():
    assert verdict(*scores(500, 800, 800, 2900)).name == "kept"
    assert "too low" in verdict(*scores(500, 800, 800, 2900, chance=0.25)).obstacle


def test_the_smallest_model_whose_every_score_is_kept_is_recommended():
    kept, unsure, unpaired = scores(300, 1, 1, 98), scores(5, 0, 0, 0), (Score(9), Score(9))
    others = [("unsure", 1, kept, unsure), ("unscored", 1), ("unpaired", 1, kept, unpaired), ("no smaller", 4, kept)]
    assert advice(FILES, run(("large", 3, kept), ("small", 2, kept), *others))[0].startswith("Recommended: small, at 2")
    assert not recommended(FILES, run(*others))
    headline, step = advice(FILES, run(others[0]))
    assert "score1 is inconclusive (about 73 tasks" in headline and step == "Try more tasks than limit=5."
    assert advice(FILES, run(("one lost", 1, scores(19, 1, 0, 0))))[1:] == [step]  # and not to drop that score


@pytest.mark.parametrize("rows", [6, 20, tiny.slow(100)])
def test_the_interval_of_a_skewed_kl_covers(rows):
    generator, covered = np.random.default_rng(0), []
    for _ in range(400):
        counts, sources = generator.integers(20, 600, rows), np.arange(rows) % 2
        kl = generator.lognormal(-0.32, 0.8, rows) * (0.5 + sources)  # its mean is 1
        score = mean_over_rows(counts * kl, counts, sources, is_positive=True)
        covered.append(score.low < 1 < score.high)
    assert 0.92 < np.mean(covered) < 0.99


@pytest.mark.parametrize(("rows", "share"), [(10, 0.5), (30, 0.9), (100, 0.7)])
def test_the_interval_of_tool_calls_covers_where_a_rows_calls_go_together(rows, share):
    generator, covered = np.random.default_rng(0), []
    for _ in range(1000):
        counts = generator.integers(1, 9, rows)
        score = share_over_rows(generator.binomial(counts, generator.beta(share, 1 - share, rows)), counts)
        covered.append(score.low < share < score.high)
    assert 0.925 < np.mean(covered) < 0.99


def test_one_far_row_leaves_a_usable_interval():
    kl, counts = np.array([0.05, 0.06, 0.05, 0.07, 0.04, 0.06, 1.2]), np.full(7, 100)
    score = mean_over_rows(counts * kl, counts, np.zeros(7), is_positive=True)
    assert 0 < score.low < score.value < score.high < 2 * kl.max()
