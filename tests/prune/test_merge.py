from functools import cache

import pytest
import torch
from torch.nn.functional import cosine_similarity, silu
from torch.testing import assert_close

from winnow.model.checkpoint.weights import Weights
from winnow.prune.checkpoint.apply import merged as merge
from winnow.prune.methods import merges
from winnow.prune.methods.align import align_groups
from winnow.prune.methods.catalog import METHODS
from winnow.prune.methods.planner import plan_layer

import planning
import reference
import tiny

MERGES = [name for name, method in METHODS.items() if method.kind == "merge"]
TOKENS = tiny.tokens([40, 25])
SHUFFLE = torch.randperm(16, generator=torch.Generator().manual_seed(0))


@cache
def observed(folder):
    return planning.evidence(folder, TOKENS)


def function(weights, expert, x):
    gate, up = (weights["gate_up"][expert] @ x).chunk(2)
    return weights["down"][expert] @ (silu(gate) * up)


def with_twin(weights, twin, of, order):
    weights = {role: tensor.clone() for role, tensor in weights.items()}
    weights["gate_up"][twin] = weights["gate_up"][of][torch.cat([order, order + 16])]
    weights["down"][twin] = weights["down"][of][:, order]
    weights["router"][twin] = weights["router"][of] * 0.99
    return weights


def test_alignment_moves_an_expert_nearer_and_leaves_its_function(checkpoint):
    weights, x = Weights(checkpoint("granite")).experts(0), torch.randn(32, 5)
    orders = align_groups(weights, {0: range(8)})
    aligned = merge(weights, [0, 1], 1, orders)
    assert_close(function(aligned, 0, x), function(weights, 1, x))
    assert (aligned["gate_up"][0] - weights["gate_up"][0]).norm() < (
        weights["gate_up"][1] - weights["gate_up"][0]
    ).norm()


@pytest.mark.parametrize(
    ("method", "order"), [("m_smoe", SHUFFLE), ("ream", SHUFFLE), *((m, torch.arange(16)) for m in MERGES)]
)
def test_an_expert_merged_with_a_copy_of_itself_is_that_expert(checkpoint, method, order):
    evidence = observed(checkpoint("granite"))[0]
    # The anchors' methods merge the least important expert, and ream merges it into the most important.
    importance = torch.tensor(plan_layer(method, evidence, 7)[0].scores)
    best, twin = int(importance.argmax()), int(importance.argsort(descending=True, stable=True)[-1])
    weights = with_twin(evidence.probed.weights, twin, best, order)
    plan, orders = plan_layer(method, planning.with_weights(evidence, weights), 7)
    (slot,) = [slot for slot, group in enumerate(plan.groups) if len(group) > 1]
    assert plan.groups[slot] == sorted([best, twin])
    group = plan.groups[slot]
    members = {role: tensor[group] for role, tensor in weights.items()}
    merged = merge(members, plan.weights[slot], 0, None if orders is None else orders[group])
    assert_close(merged["gate_up"][0], weights["gate_up"][best])
    assert_close(merged["down"][0], weights["down"][best])


@pytest.fixture(scope="module", params=tiny.PRESETS)
def pruning(request, checkpoint, tmp_path_factory):
    """Return a model's folder, the stock model, and that model pruned to four experts."""
    source = checkpoint(request.param)
    pruned = planning.write(planning.plan(source, observed(source), "reap", 4), tmp_path_factory.mktemp("pruned"))
    return source, tiny.load(source), tiny.load(pruned)


@pytest.mark.parametrize("method", MERGES)
def test_a_merged_checkpoint_is_stock_and_as_small_as_a_pruned_one(pruning, tmp_path, method):
    source, original, pruned = pruning
    layers = observed(source)
    planned = planning.plan(source, layers, method, 4)
    merged = tiny.load(planning.write(planned, tmp_path / "merged"))
    assert merged.num_parameters() == pruned.num_parameters()
    assert merged(**vars(TOKENS)).logits.isfinite().all()

    plan = planned.plan.layers[2]
    (router, experts), (old_router, old) = (tiny.moe_blocks(m)[2] for m in (merged, original))
    assert sorted(member for group in plan.groups for member in group) == list(range(8))
    assert torch.equal(router.weight, old_router.weight[plan.keep])
    importance = torch.tensor(plan_layer("reap" if method == "ream" else "frequency", layers[2], 4)[0].scores)
    for slot, group in enumerate(plan.groups):
        assert importance[plan.keep[slot]] == importance[group].max()
        if layers[2].routing.groups == 2:
            assert {member // 4 for member in group} == {slot // 2}
        shares = importance[group] if importance[group].any() else torch.ones(len(group))
        # A sum over the neurons does not depend on their alignment.
        assert_close(experts.down_proj[slot].sum(1), shares / shares.sum() @ old.down_proj[group].sum(2))


def test_the_papers_form_keeps_the_router_and_fills_every_slot(checkpoint, tmp_path):
    source = checkpoint("mixtral")
    planned = planning.plan(source, observed(source), "hc_smoe", 4, keep_router=True)
    router, experts = tiny.moe_blocks(tiny.load(planning.write(planned, tmp_path / "merged")))[1]
    assert torch.equal(router.weight, tiny.moe_blocks(tiny.load(source))[1][0].weight)
    assert len(experts.down_proj.unique(dim=0)) == 4
    assert all(len(experts.down_proj[group].unique(dim=0)) == 1 for group in planned.plan.layers[1].groups)


def test_experts_that_were_never_used_get_a_plain_mean(checkpoint):
    layers = planning.evidence(checkpoint("granite"), tiny.tokens([1])).values()
    unused = [
        weights
        for layer in layers
        for plan in (plan_layer(method, layer, 4)[0] for method in MERGES)
        for group, weights in zip(plan.groups, plan.weights, strict=True)
        if not layer.statistics.count[group].any()
    ]
    assert max(map(len, unused)) > 1
    assert all(weights == pytest.approx([1 / len(weights)] * len(weights)) for weights in unused)


def test_distances_equal_their_formulas(checkpoint):
    model, evidence = tiny.load(checkpoint("granite")), observed(checkpoint("granite"))[1]
    router, experts = tiny.moe_blocks(model)[1]
    inputs = [x for x, _, _ in reference.routed_tokens(model, TOKENS)[1]]
    outputs = torch.stack([torch.stack([reference.expert_output(experts, e, x) for x in inputs]) for e in range(8)])
    logits = (router.weight @ torch.stack(inputs).T).double()
    gated = (outputs * logits.softmax(0)[..., None]).mean(1)

    def apart(vectors, i, j):
        return (1 - cosine_similarity(vectors[i], vectors[j], dim=-1)).mean()

    formulas = {
        merges.hc_smoe: lambda i, j: (outputs[i].mean(0) - outputs[j].mean(0)).norm(),
        merges.m_smoe: lambda i, j: apart(logits, i, j),
        merges.submoe: lambda i, j: apart(outputs, i, j),
        merges.ream: lambda i, j: (apart(logits, i, j) + apart(gated, i, j)) / 2,
    }
    for method, formula in formulas.items():
        expected = torch.tensor([[formula(i, j) for j in range(8)] for i in range(8)])
        assert_close(method(evidence).distance.double(), expected, rtol=1e-3, atol=1e-5)


def groups_of(labels):
    return sorted([i for i, other in enumerate(labels) if other == label] for label in set(labels))


def test_groupings_on_a_line():
    points, importance = torch.tensor([0.0, 1, 3, 10, 11]), torch.tensor([9, 1, 1, 1, 8])
    distance = (points[:, None] - points).abs()
    assert groups_of(merges.average_linkage(distance, importance, 3)) == [[0, 1], [2], [3, 4]]
    assert groups_of(merges.nearest_anchor(distance, importance, 2)) == [[0, 1, 2], [3, 4]]
    assert groups_of(merges.anchors_choose(distance, importance, 2, size=16)) == [[0, 1, 2, 3], [4]]
    assert groups_of(merges.anchors_choose(distance, importance, 2, size=2)) == [[0, 1, 2], [3, 4]]
    assert groups_of(merges.k_means(1 - (distance / 10).cos(), importance, 2, (0, 0))) == [[0, 1, 2], [3, 4]]


def test_equal_experts_still_fill_every_group():
    assert len(set(merges.k_means(torch.zeros(6, 6), torch.ones(6), 4, (0, 0)))) == 4
