import itertools
import math

import numpy as np
import pytest
from evalplus.eval import estimate_pass_at_k
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from winnow.report.statistics import Score, paired_change, pass_at


def scores(kept, lost, gained, missed):
    before = [1] * (kept + lost) + [0] * (gained + missed)
    return Score.of_tasks(before), Score.of_tasks([1] * kept + [0] * lost + [1] * gained + [0] * missed)


@given(st.integers(1, 7), st.integers(0, 7), st.integers(1, 7))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(samples, passed, k):
    passed, k = min(passed, samples), min(k, samples)
    subsets = [min(subset) < passed for subset in itertools.combinations(range(samples), k)]
    assert pass_at(k, samples, passed) == pytest.approx(np.mean(subsets))
    assert pass_at(k, samples, passed) == pytest.approx(estimate_pass_at_k(samples, [passed], k)[0])


@pytest.mark.parametrize(("passed", "tasks"), [(0, 20), (55, 164), (378, 378), (1, 1)])
def test_the_interval_is_wilsons(passed, tasks):
    score = Score.of_tasks([1] * passed + [0] * (tasks - passed))
    expected = stats.binomtest(passed, tasks).proportion_ci(method="wilson")
    assert (score.value, score.low, score.high) == pytest.approx((passed / tasks, *expected))


def direction(change):
    return "within noise" if change.p >= 0.05 else "worse" if change.difference < 0 else "better"


@pytest.mark.parametrize(
    ("lost", "gained", "verdict"),
    [(0, 0, "within noise"), (5, 0, "within noise"), (6, 0, "worse"), (12, 9, "within noise"), (2, 11, "better")],
)
def test_the_paired_test_is_mcnemars(lost, gained, verdict):
    change = paired_change(*scores(50, lost, gained, 90))
    tail = sum(math.comb(lost + gained, n) for n in range(min(lost, gained) + 1)) / 2 ** (lost + gained)
    assert (change.lost, change.gained, direction(change)) == (lost, gained, verdict)
    assert change.p == pytest.approx(min(1, 2 * tail))
    assert change.low < change.difference < change.high
    assert (change.low <= 0 <= change.high) == (verdict == "within noise")


def test_many_small_losses_are_worse_by_the_test_and_by_the_interval():
    change = paired_change(Score.of_tasks([1] * 164), Score.of_tasks([0.9] * 10 + [1] * 154))
    assert direction(change) == "worse" and change.high < 0


def test_shares_of_samples_are_tested_by_all_their_signs():
    steps = np.array([-0.5, -0.25, -0.25, 0.25, -0.5, -0.75])
    change = paired_change(Score.of_tasks([0.75] * 7), Score.of_tasks([*(0.75 + steps), 0.75]))
    sums = [abs(steps @ signs) for signs in itertools.product((-1, 1), repeat=len(steps))]
    assert change.p == pytest.approx(np.mean(np.array(sums) >= abs(steps.sum())))


def test_a_mean_of_equally_uncertain_scores_has_the_standard_error_of_a_mean():
    mean = Score.mean_of([Score.of_estimate(value, 0.04) for value in (0.2, 0.3, 0.5, 0.6)])
    assert (mean.value, mean.low, mean.high) == pytest.approx((0.4, *stats.norm.interval(0.95, 0.4, 0.04 / 4**0.5)))


@pytest.mark.slow
def test_intervals_cover_the_truth_95_times_in_100():
    generator, covered = np.random.default_rng(0), []
    for _ in range(600):
        (a, b), (c, d) = (scores(*generator.multinomial(tasks, [0.3, 0.1, 0.05, 0.55])) for tasks in (164, 60))
        mean = Score.mean_of([a, c])
        found = (paired_change(a, b), mean, paired_change(mean, Score.mean_of([b, d])))
        covered.append(
            [interval.low < truth < interval.high for interval, truth in zip(found, (-0.05, 0.4, -0.05), strict=True)]
        )
    assert np.mean(covered, 0) == pytest.approx([0.95] * 3, abs=0.025)


def test_scores_of_other_tasks_are_not_paired():
    assert paired_change(Score.of_tasks([1, 0]), Score.of_tasks([1])) is None
    assert paired_change(Score.of_estimate(3, 1), Score.of_estimate(4, None)) is None
