"""A matrix's sensitivity predicts the KL that noise in it causes in stock transformers."""

import statistics

import pytest
import torch

from winnow.prune.methods.calibration import Weighted
from winnow.quantise.sensitivity import drawn_starts, measure_sensitivities

import tiny
from peak_memory import PeakMemory

TOKENS = tiny.tokens([24] * 62 + [9, 17])
NOISE = 1e-8


def measured(folder, data=None, **machine):
    runner = tiny.runner(folder, **{"batch_tokens": 1024} | machine)
    return measure_sensitivities(runner, data or Weighted.evenly(TOKENS), 0, "sensitivity")


def kl_per_noise(model, matrix, draws=12):
    def log_probs():
        return model(TOKENS.input_ids).logits[:, 1:][TOKENS.attention_mask[:, 1:].bool()].double().log_softmax(-1)

    exact, before, kls = log_probs(), matrix.clone(), []
    generator = torch.Generator().manual_seed(0)
    for _ in range(draws):
        sizes = (NOISE * before.square().mean(-1, keepdim=True)).sqrt()
        matrix += sizes * torch.randn(matrix.shape, generator=generator)
        kls.append(float((exact.exp() * (exact - log_probs())).sum(-1).mean()))
        matrix.copy_(before)
    return statistics.median(kls) / NOISE  # a rare draw does change a token's experts, which no gradient sees


@pytest.mark.parametrize("family", ["qwen3", tiny.slow("glm")])
def test_it_predicts_the_kl_of_noise(checkpoint, family):
    found, model = measured(checkpoint(family)), tiny.load(checkpoint(family))
    layer, experts = max(tiny.moe_blocks(model).items())
    gate, up = experts[1].gate_up_proj.chunk(2, 1)
    matrices = {f"experts.{layer}.{role}": found for role, found in (("gate", gate), ("up", up))}
    matrices |= {f"experts.{layer}.down": experts[1].down_proj, "head": model.lm_head.weight}
    matrices |= {"embeddings": model.model.embed_tokens.weight}
    matrices |= {name: model.get_submodule(name).weight for name in found if ".0.self_attn." in name}
    assert len(matrices) == 9
    for name, matrix in matrices.items():
        assert found[name] == pytest.approx(kl_per_noise(model, matrix), rel=0.3), name


def test_the_batches_and_the_memory_change_nothing(checkpoint):
    few = Weighted.evenly(TOKENS[-6:])
    usual = measured(checkpoint("granite"), few)
    tight = measured(
        checkpoint("granite"), few, batch_tokens=48, memory_bytes=tiny.too_little_memory(checkpoint("granite"))
    )
    assert tight == pytest.approx(usual, rel=1e-3) and min(usual.values()) > 0


def test_a_token_without_weight_counts_for_nothing(checkpoint):
    data = Weighted.evenly(TOKENS[:4])
    data.weights[:, 12:] = 0
    other = Weighted(TOKENS[torch.arange(4)], data.weights)
    other.tokens.input_ids[:, 12:] = 7
    assert measured(checkpoint("granite"), other) == pytest.approx(measured(checkpoint("granite"), data), rel=1e-3)


def test_short_rows_do_not_bring_more_padding_than_was_planned_for():
    short, mixed = (Weighted.evenly(tiny.tokens(lengths, width=64)) for lengths in ([8] * 90, [2] * 80 + [64] * 2))
    assert drawn_starts([short], 32, 400, 800, 0).weights.shape == (50, 8)
    assert drawn_starts([mixed], 32, 400, 800, 0).weights.shape == (25, 32)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["kimi_linear", "qwen3_next"])  # linear attention takes most
def test_the_estimate_covers_what_is_used(model_type):
    runner = tiny.runner(tiny.shared(model_type, hidden_size=128), batch_tokens=512)
    with PeakMemory() as memory:
        measure_sensitivities(runner, Weighted.evenly(tiny.tokens([256] * 4)), 0, "sensitivity")
    assert 0.1 < memory.peak / runner.budget.needs.device_bytes <= 1
