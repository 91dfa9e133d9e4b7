"""Fidelity equals what the stock models give."""

import pytest
import torch

from winnow.checkpoint.apply import PlannedExperts
from winnow.checkpoint.plan import LayerPlan, Plan
from winnow.checkpoint.write import write_checkpoint
from winnow.evaluate.fidelity import divergence, final_states
from winnow.formats.weights import Weights

import tiny


def test_divergence_equals_that_of_the_stock_models(any_checkpoint, tmp_path):
    weights, pruned, tokens = Weights(any_checkpoint), tmp_path / "pruned", tiny.tokens([200, 3, 90])
    layers = dict.fromkeys(weights.layout.moe_layers, LayerPlan(keep=[0, 1, 6, 7]))
    write_checkpoint(PlannedExperts(weights, Plan(experts=4, layers=layers)), pruned, {"settings": {}})
    runners = [tiny.runner(folder) for folder in (any_checkpoint, pruned)]
    states = [final_states(runner, {"s": tokens}, "test")["s"] for runner in runners]

    p, q = (
        torch.distributions.Categorical(logits=tiny.load(folder)(**vars(tokens)).logits[tokens.attention_mask == 1])
        for folder in (any_checkpoint, pruned)
    )
    expected = {
        "tokens": 293,
        "kl": float(torch.distributions.kl_divergence(p, q).mean()),
        "top1_agreement": float((p.mode == q.mode).float().mean()),
    }
    assert expected["kl"] > 1e-3
    assert divergence(runners[1], *states) == pytest.approx(expected, rel=1e-3)
