from dataclasses import replace

import pytest
import torch

from winnow.errors import WinnowError
from winnow.prune.methods.catalog import METHODS
from winnow.prune.methods.planner import keep_best, plan_layer, protected_experts

import planning
import reference
import tiny

# From an expert's (gate, output) at each token routed to it.
SLOW_SCORES = {
    "reap": lambda pairs: sum(g * f.norm() for g, f in pairs) / len(pairs),
    "frequency": len,
    "ean_sum": lambda pairs: sum(f.norm() for _, f in pairs),
    "ean_mean": lambda pairs: sum(f.norm() for _, f in pairs) / len(pairs),
    "weighted_ean_sum": lambda pairs: sum(g * f.norm() for g, f in pairs),
    "weighted_frequency_sum": lambda pairs: sum(g for g, _ in pairs),
    "ean_ca": lambda pairs: (sum(f for _, f in pairs) / len(pairs)).norm(),
    "max_activations": lambda pairs: max(abs(value) for _, f in pairs for value in f),
    "weighted_energy": lambda pairs: sum(g**2 * f.dot(f) for g, f in pairs),
}
FEW_TOKENS = tiny.tokens([2, 1])  # so that some experts get none


@pytest.fixture(scope="module")
def granite_layers(checkpoint):
    return planning.evidence(checkpoint("granite"), tiny.tokens([40]))


def test_every_score_has_a_reference():
    assert {name for name, method in METHODS.items() if method.kind == "score"} == {*SLOW_SCORES, "razor", "random"}


@pytest.mark.parametrize("tokens", [FEW_TOKENS, tiny.tokens([9, 5])], ids=["few tokens", "more"])
def test_scores_equal_their_formulas(any_checkpoint, tokens):
    evidence = planning.evidence(any_checkpoint, tokens)[2]
    records = reference.expert_records(tiny.load(any_checkpoint), tokens)[2]
    assert tokens is not FEW_TOKENS or not all(records)
    for method, slow in SLOW_SCORES.items():
        expected = [float(slow(pairs)) if pairs else 0 for pairs in records]
        assert plan_layer(method, evidence, 6)[0].scores == pytest.approx(expected, rel=1e-4), method


def test_razor_equals_deleting_each_expert_from_the_stock_layer(any_checkpoint):
    tokens, model = tiny.tokens([9, 5]), tiny.load(any_checkpoint)
    routed = reference.routed_tokens(model, tokens)[2]
    expected = []
    for expert in range(8):
        inputs = [x for x, ids, _ in routed if expert in ids]
        others = [other for other in range(8) if other != expert]
        expected.append(
            float(reference.squared_change(model, 2, torch.stack(inputs), others).mean().sqrt()) if inputs else 0
        )
    scores = plan_layer("razor", planning.evidence(any_checkpoint, tokens)[2], 6)[0].scores
    assert scores == pytest.approx(expected, rel=1e-3)


def test_random_depends_on_the_seed_and_the_layer(granite_layers):
    evidence = granite_layers[0]
    seeds = [(0, 0), (0, 0), (1, 0), (0, 1)]
    first, again, *others = (plan_layer("random", replace(evidence, seed=seed), 4)[0].scores for seed in seeds)
    assert first == again and first not in others


def test_the_lower_id_stays_in_a_tie_and_groups_lose_equally():
    scores = torch.tensor([1.0, 1, 0, 1, 5, 9, 5, 7])
    assert keep_best(scores, 6) == [0, 1, 4, 5, 6, 7]
    assert keep_best(scores, 4, groups=2) == [0, 1, 5, 7]


@pytest.mark.parametrize(("protect", "expected"), [("none", []), ("super", [(2, 7)]), ("outliers", [(2, 7), (6, 0)])])
def test_super_experts_are_early_outliers(protect, expected):
    largest = {layer: torch.linspace(1, 2, 128) for layer in range(1, 8)}
    largest[2][7], largest[6][0] = 900, 1000
    largest[3][3] = 50  # above the percentile, but below a tenth of the maximum
    masks = protected_experts(largest, 8, protect)
    assert [(layer, int(e)) for layer, mask in masks.items() for e in mask.nonzero()] == expected


@pytest.mark.parametrize("method", METHODS)
def test_a_protected_expert_stays_unmerged_under_every_method(granite_layers, method):
    evidence = granite_layers[1]
    removed = min(set(range(8)) - set(plan_layer(method, evidence, 4)[0].keep))
    plan = plan_layer(method, replace(evidence, protected=torch.arange(8) == removed), 4)[0]
    assert removed in plan.keep and len(plan.keep) == 4 and plan.protected == [removed]
    assert plan.groups is None or [removed] in plan.groups


def test_more_protected_experts_than_places_are_refused(checkpoint):
    evidence = planning.evidence(checkpoint("granite"), FEW_TOKENS, protected=[0, 1, 2])[0]
    with pytest.raises(WinnowError, match="protect=none"):
        plan_layer("reap", evidence, 2)
