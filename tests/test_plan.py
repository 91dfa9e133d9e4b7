import pytest
import torch

from winnow.methods.planner import plan_layer
from winnow.methods.select import keep_best
from winnow.observe.observer import observe

import reference
import tiny

SLOW_SCORES = {
    "reap": lambda records: sum(g * f.norm() for g, f in records) / len(records),
    "frequency": len,
}


@pytest.mark.parametrize("method", SLOW_SCORES)
def test_a_score_equals_its_formula(any_checkpoint, method):
    tokens, runner = tiny.tokens([5, 3]), tiny.runner(any_checkpoint)
    statistics, _ = observe(runner, tokens, 8, 0, lambda _: None)[2]
    records = reference.expert_records(tiny.load(any_checkpoint), tokens)[2]
    expected = [float(SLOW_SCORES[method](own)) if own else 0 for own in records]
    assert plan_layer(method, statistics, runner.weights.layout.routing, 6).scores == pytest.approx(expected, rel=1e-4)


def test_the_lower_id_stays_in_a_tie_and_groups_lose_equally():
    scores = torch.tensor([1.0, 1, 0, 1, 5, 9, 5, 7])
    assert keep_best(scores, 6) == [0, 1, 4, 5, 6, 7]
    assert keep_best(scores, 4, groups=2) == [0, 1, 5, 7]
