"""Test how planning uses its device: the size of its chunks, and that it never waits for single values."""

from dataclasses import replace
from itertools import permutations

import pytest
import torch
from torch.testing import assert_close

from winnow.model.architecture.layout import Routing
from winnow.prune.methods import align
from winnow.prune.methods.evidence import ProbedLayer, tokens_per_chunk
from winnow.prune.methods.layer_error import LayerError
from winnow.prune.methods.planner import plan_layer
from winnow.prune.observe.probe import Probe

import planning
import reference
import tiny

# DeepSeek-V3's layer, and the default probe.
EXPERTS, STREAM_WIDTH, EXPERT_WIDTH, TOKENS = 256, 7168, 2048, 4096
DOWN = torch.empty(EXPERTS, STREAM_WIDTH, EXPERT_WIDTH, device="meta")


@pytest.fixture(scope="module")
def evidence(checkpoint):
    return planning.evidence(checkpoint("glm-grouped"), tiny.tokens([20, 11]))[2]


def in_chunks(evidence, tokens):
    return replace(evidence, load=lambda: replace(evidence.probed, chunk_tokens=tokens))


@pytest.mark.parametrize("tokens", [1, 7, 100])
def test_the_outputs_are_the_stock_experts_at_any_chunk_size(evidence, checkpoint, tokens):
    layer, experts = in_chunks(evidence, tokens).probed, tiny.moe_blocks(tiny.load(checkpoint("glm-grouped")))[2][1]
    outputs = torch.stack([reference.expert_output(experts, expert, layer.probe.inputs.T) for expert in range(8)])
    weight = torch.rand(layer.logits.shape, generator=torch.Generator().manual_seed(0))
    close = {"rtol": 1e-4, "atol": 1e-5}
    assert_close(layer.gram.double(), torch.einsum("idt,jdt->tij", outputs, outputs), **close)
    assert_close(layer.summed_outputs(weight).double(), torch.einsum("te,edt->ed", weight.double(), outputs), **close)


@pytest.mark.parametrize("method", ["reconstruct", "razor", "hc_smoe", "submoe", "ream"])
def test_a_plan_does_not_depend_on_the_chunk_size(evidence, method):
    whole, chunked = (plan_layer(method, in_chunks(evidence, tokens), 4)[0] for tokens in (100, 3))
    assert (chunked.keep, chunked.groups) == (whole.keep, whole.groups)
    assert chunked.scores == pytest.approx(whole.scores, rel=1e-4)


@pytest.mark.parametrize("free_gb", [3, 10, 55, 115])
def test_chunks_on_an_accelerator_fit_its_free_memory_and_use_a_fair_part(free_gb):
    gram_bytes = 4 * TOKENS * EXPERTS**2
    copy_bytes = 4 * tokens_per_chunk(DOWN, TOKENS, free_gb * 10**9) * EXPERTS * STREAM_WIDTH
    assert 5 * copy_bytes < free_gb * 10**9 - gram_bytes < 16 * copy_bytes


def test_a_full_device_still_gets_chunks():
    assert tokens_per_chunk(DOWN, TOKENS, 0) == 9


def test_chunks_on_a_cpu_follow_from_the_shape_alone():
    down = torch.zeros(()).expand(DOWN.shape)
    assert {tokens_per_chunk(down, TOKENS, free) for free in (None, 0, 10**12)} == {256}


def test_a_real_sized_layer_takes_few_chunks_and_a_search_step_reads_no_value():
    # A tensor on the meta device has no values, so anything that would wait for an accelerator raises.
    chunks = []

    def run_all(inputs, logits):
        chunks.append(len(inputs))
        return inputs.expand(EXPERTS, -1, -1)

    with torch.device("meta"):
        probe = Probe(torch.empty(TOKENS, STREAM_WIDTH), torch.empty(TOKENS, EXPERTS), *torch.empty(2, TOKENS))
        weights = {"down": DOWN, "selection_bias": torch.empty(EXPERTS)}
    routing = Routing(top_k=8, groups=8, top_groups=4, scoring="sigmoid")
    error = LayerError(ProbedLayer(probe, weights, run_all, free_bytes=55 * 10**9), routing)
    assert error.without_each(error.everyone).shape == (TOKENS, EXPERTS)
    assert chunks == [512] * 8


@pytest.mark.parametrize("threads", [1, 3])
def test_alignment_finds_the_best_of_all_orders_on_any_number_of_threads(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    generator = torch.Generator().manual_seed(0)
    gate, up, down = torch.randn(3, 8, 4, 6, generator=generator)
    groups = {2: [0, 2, 3, 7], 5: [1, 4, 5], 6: [6]}
    orders = align.align_groups({"gate_up": torch.cat([gate, up], 1), "down": down.mT}, groups)
    for anchor, members in groups.items():
        for member in members:
            distances = {
                order: sum((matrix[member, list(order)] - matrix[anchor]).square().sum() for matrix in (gate, up, down))
                for order in permutations(range(4))
            }
            assert tuple(orders[member].tolist()) == min(distances, key=distances.get)
