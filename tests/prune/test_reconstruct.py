from dataclasses import replace
from itertools import combinations

import pytest
import torch

from winnow.prune.methods.evidence import ProbedLayer
from winnow.prune.methods.layer_error import LayerError
from winnow.prune.methods.planner import plan_layer

import planning
import reference
import tiny

ROUTERS = {
    "softmax after the top k": ("granite", {}),
    "softmax before the top k": ("qwen3", {"norm_topk_prob": False}),
    "softmax before the top k, normalised": ("qwen3", {"norm_topk_prob": True}),
    "sigmoid with bias and scale": ("glm", {}),
    "sigmoid, not normalised": ("glm", {"norm_topk_prob": False}),
    "one group of two": ("glm-grouped", {"favoured_bias": 0.1}),
    "one group of two, top 1": ("glm-grouped", {"favoured_bias": 0.1, "num_experts_per_tok": 1}),
}
TOKENS = tiny.tokens([60, 45, 60])


@pytest.fixture(scope="module", params=ROUTERS)
def source(request, tmp_path_factory):
    name, changes = ROUTERS[request.param]
    return tiny.save(name, tmp_path_factory.mktemp("router"), **changes)


@pytest.fixture(scope="module")
def model(source):
    return tiny.load(source)


@pytest.fixture(scope="module")
def layers(source):
    return planning.evidence(source, TOKENS)


def stock_inputs_and_weights(model):
    """Return layer 2's inputs, and 1 / ‖stream after it‖², which the error is relative to."""
    norms = []
    hook = model.model.layers[2].register_forward_hook(lambda _, __, stream: norms.append(stream[0].norm(dim=1)))
    inputs = torch.stack([x for x, _, _ in reference.routed_tokens(model, TOKENS)[2]])
    hook.remove()
    return inputs, torch.cat(norms) ** -2


def test_every_candidates_error_is_exact_after_earlier_removals(model, layers):
    evidence = layers[2]
    alive = [0, 1, 3, 4, 5, 6]
    errors = LayerError(evidence.probed, evidence.routing).without_each(torch.tensor([e in alive for e in range(8)]))
    for expert in alive:
        measured = reference.squared_change(model, 2, evidence.probed.probe.inputs, set(alive) - {expert})
        torch.testing.assert_close(errors[:, expert].float(), measured, rtol=1e-3, atol=1e-4)


def test_the_predicted_error_is_that_of_the_written_layer(source, model, layers, tmp_path):
    planned = planning.plan(source, layers, "reconstruct", 4)
    pruned = tiny.load(planning.write(planned, tmp_path / "pruned"))
    inputs, weights = stock_inputs_and_weights(model)
    before, after = (reference.routed_output(*tiny.moe_blocks(m)[2], inputs) for m in (model, pruned))
    measured = ((after - before).square().sum(1) * weights).mean()
    assert planned.plan.layers[2].error == pytest.approx(float(measured), rel=1e-3)


@pytest.mark.parametrize("kept", [6, 4])
def test_the_greedy_choice_is_close_to_exhaustive_search(model, layers, kept):
    inputs, weights = stock_inputs_and_weights(model)
    is_grouped = layers[2].routing.groups == 2
    errors = {
        keep: float((reference.squared_change(model, 2, inputs, keep) * weights).mean())
        for keep in combinations(range(8), kept)
        if not is_grouped or sum(expert < 4 for expert in keep) == kept // 2
    }
    chosen = tuple(plan_layer("reconstruct", layers[2], kept)[0].keep)
    assert errors[chosen] <= 1.1 * min(errors.values())
    assert max(errors.values()) > 1.2 * min(errors.values())


def test_the_expert_that_makes_an_attention_sink_stays_however_little_its_token_counts():
    evidence = planning.evidence(tiny.shared("granitemoe"), TOKENS)[0]
    probe, weights = evidence.probed.probe, evidence.probed.weights
    logits = probe.logits.index_fill(1, torch.tensor(7), -99)
    logits[0, 7] = 99  # only the first token uses it

    def run_all(inputs, logits):
        outputs = evidence.probed.run_all(inputs, logits)
        outputs[7] = 1000 * probe.stream_norm[0] / outputs.shape[2] ** 0.5
        return outputs

    first = torch.arange(len(logits)) == 0
    norms, counts = probe.stream_norm * torch.where(first, 1000, 1), torch.where(first, 1e-3, 1)
    sunk = ProbedLayer(replace(probe, logits=logits, stream_norm=norms, weight=counts), weights, run_all)
    assert 7 in plan_layer("reconstruct", replace(evidence, load=lambda: sunk), 4)[0].keep
