"""Frequent tokens count less in the first layers."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from winnow.data.sampling.labels import Labels
from winnow.data.tokens import Tokens
from winnow.prune.checkpoint.plan import Plan
from winnow.prune.methods.calibration import (
    PLAN_EXPONENT,
    REFIT_EXPONENT,
    Weighted,
    answer_weighted,
    discounted,
    token_frequencies,
    weights_in_probe,
)
from winnow.prune.methods.planner import plan_layer

import planning
from project import Project


def test_tokens_are_counted_over_all_parts_without_padding_and_first_tokens_stay_rare():
    parts = [Tokens.padded([[5, 5, 6], [7, 5]], 3, 99), Tokens.padded([[6, 8, 0, 0]], 5, 0)]
    found = [each[part.attention_mask.bool()] for part, each in zip(parts, token_frequencies(parts), strict=True)]
    assert [each.tolist() for each in found] == [[1, 3, 2, 1, 3], [1, 1, 2, 2]]


def test_a_probes_tokens_are_counted_over_all_sources():
    sources = [Weighted.evenly(Tokens.padded([ids], 4, 0)) for ids in ([1, 5, 6], [2, 5, 5, 7])]
    assert weights_in_probe(sources, 100, 0).frequencies.tolist() == [1, 3, 1, 1, 3, 3, 1]


def test_more_of_the_same_text_gives_the_same_frequencies():
    ids = (3000 * torch.rand(16, 512, generator=torch.Generator().manual_seed(0)) ** 3).long()
    small = Tokens(ids, torch.ones_like(ids))
    (once,), (often, *_) = token_frequencies([small]), token_frequencies([small] * 50)
    assert once.min() == 1 and once.max() == (ids == 0).sum()
    assert_close(often, once)


@pytest.mark.parametrize(
    ("first_exponent", "layer", "expected"),
    [(PLAN_EXPONENT, 0, 1 / 64), (PLAN_EXPONENT, 2, 1 / 8), (REFIT_EXPONENT, 0, 1 / 8), (REFIT_EXPONENT, 8, 1 / 2)],
)
def test_the_discount_fades_with_depth(first_exponent, layer, expected):
    found = discounted(torch.tensor([3.0, 3.0]), torch.tensor([1.0, 64.0]), layer, first_exponent)
    assert found.tolist() == pytest.approx([3, 3 * expected])


def test_the_workflows_plan_is_that_of_tokens_weighted_by_a_plain_count(checkpoint, tmp_path):
    project = Project(tmp_path, checkpoint("granite"))
    project.make("plan_variant", method="reconstruct", ratio=0.5)
    (token_file,), (plan_file,) = project.results.glob("tokens/*"), project.results.glob("plans/*/plan.json")
    tokens, weights = answer_weighted(Tokens.load(token_file), Labels.load(token_file).kinds)
    counts, real = Counter(tokens.input_ids[tokens.attention_mask.bool()].tolist()), tokens.attention_mask.bool()
    frequencies = torch.tensor([[1] + [counts[token] for token in ids[1:]] for ids in tokens.input_ids.tolist()])

    def error(evidence, weight):
        probed = replace(evidence.probed, probe=replace(evidence.probed.probe, weight=weight[real]))
        return plan_layer("reconstruct", replace(evidence, load=lambda: probed), 4)[0].error

    for layer, evidence in planning.evidence(checkpoint("granite"), tokens).items():
        found = Plan.load(plan_file).layers[layer].error
        assert found == pytest.approx(error(evidence, weights / frequencies ** (2 / (2 + layer))), rel=1e-4)
        assert found != pytest.approx(error(evidence, weights), rel=1e-3)
