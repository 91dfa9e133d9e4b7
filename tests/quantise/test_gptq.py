"""GPTQ rounds as its paper does, on the inputs that the stock model gives each matrix."""

from functools import partial

import pytest
import torch
from compressed_tensors.quantization import FP4_E2M1_DATA
from torch.testing import assert_close

from winnow.engine.experts import inner_activation
from winnow.engine.sweep import Step, sweep
from winnow.model.codecs.fp4 import NVFP4
from winnow.model.codecs.integers import INT4
from winnow.quantise.gptq import gptq, round_to_nearest
from winnow.quantise.hessians import Hessian, gather_inputs
from winnow.quantise.llama_cpp.importance import squared_inputs
from winnow.quantise.llama_cpp.squares import INPUTS
from winnow.quantise.memory import gathered_rows, gptq_budget

import tiny

SCHEMES = [INT4(torch.float32, 16), NVFP4(torch.float32, 16)]


def problem(matrices=3, rows=6, columns=80):
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(matrices, columns, columns, generator=generator) * torch.logspace(0, -2, columns)[:, None]
    inputs = torch.randn(matrices, 400, columns, generator=generator) @ mixing
    return torch.randn(matrices, rows, columns, generator=generator), inputs.mT @ inputs


def optimal_brain_quantiser(scheme, weights, hessian, steps):
    """Round a column, and move the others by the inverse of their Hessian, in float64."""
    weights, diagonal = weights.double().clone(), hessian.diagonal().double()
    damped = hessian.double() + 0.01 * (diagonal + diagonal.sort().values[len(diagonal) // 2]).diag()
    order = diagonal.argsort(descending=True).tolist()
    for place, column in enumerate(order):
        left, step = order[place:], steps[:, column // 16].double()
        inverse = damped[left][:, left].inverse()
        error = weights[:, column] - scheme.codes(weights[:, column] / step) * step
        weights[:, left] -= error[:, None] * inverse[0] / inverse[0, 0]
    return weights.float()


def output_error(weights, rounded, hessians):
    error = rounded.values() - weights
    return ((error @ hessians) * error).sum()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_batch_equals_the_slow_method_and_beats_plain_rounding(scheme):
    weights, hessians = problem()
    rounded = gptq(scheme, weights, hessians)
    expected = [optimal_brain_quantiser(scheme, *each) for each in zip(weights, hessians, rounded.steps, strict=True)]
    assert_close(rounded.values(), torch.stack(expected))
    plain = round_to_nearest(scheme, weights)
    assert output_error(weights, rounded, hessians) < 0.5 * output_error(weights, plain, hessians)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_zero_weights_and_no_inputs_give_plain_rounding(scheme):
    weights, hessians = problem()
    weights[0, 0] = 0
    rounded = gptq(scheme, weights, torch.zeros_like(hessians))
    assert torch.equal(rounded.values(), round_to_nearest(scheme, weights).values())
    assert rounded.values()[0, 0].eq(0).all() and rounded.steps.gt(0).all()


def test_a_massive_input_does_not_switch_off_the_other_columns():
    weights, hessians = problem()
    massive = hessians.clone()
    massive[:, 0, 0] *= 1e8
    scheme, others = SCHEMES[0], hessians[:, 1:, 1:]
    errors = [
        (r.values() - weights)[..., 1:] for r in (gptq(scheme, weights, massive), round_to_nearest(scheme, weights))
    ]
    fitted, plain = (((error @ others) * error).sum() for error in errors)
    assert fitted < 0.7 * plain


def test_fp4_values_are_those_of_compressed_tensors():
    ratios = torch.arange(-8, 8, 1 / 16)
    assert torch.equal(SCHEMES[1].codes(ratios.clone()), FP4_E2M1_DATA.cast_to_fp4(ratios.clamp(-6, 6)))


def test_an_estimate_leans_on_its_prior_only_while_rows_are_few():
    prior, generator = torch.eye(8) + 0.5, torch.Generator().manual_seed(0)
    hessian = Hessian.empty(8, torch.device("cpu"))
    assert_close(hessian.estimate(prior), prior / 1.5)
    hessian.add(torch.randn(20000, 8, generator=generator) * 7, torch.full((20000,), 0.1))
    assert_close(hessian.estimate(prior), torch.eye(8), atol=0.04, rtol=0)


def test_the_sums_are_those_of_the_stock_model_token_by_token(checkpoint):
    tokens, counts = tiny.tokens([9, 5, 9]), torch.tensor([1.0, 3.0, 0.5])
    runner, paths = tiny.runner(checkpoint("qwen3"), batch_tokens=18), ["self_attn.q_proj", "self_attn.k_proj"]
    by_token = counts[:, None] * tokens.attention_mask
    dense, routed = gather_inputs(Step(runner, range(1), list(runner.batches(tokens))), paths, [by_token])

    model, seen = tiny.load(checkpoint("qwen3")), {}
    layer = model.model.layers[0]
    for name in (paths[0], "post_attention_layernorm", "mlp.experts"):
        layer.get_submodule(name).register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args}))
    attention, experts = torch.zeros(32, 32), torch.zeros(8, 32, 32)
    for ids, mask, count in zip(tokens.input_ids, tokens.attention_mask.bool(), counts, strict=True):
        model(ids[mask][None])
        attention += count * seen[paths[0]][0][0].T @ seen[paths[0]][0][0]
        for stream, x, chosen, gates in zip(seen["post_attention_layernorm"][0][0], *seen["mlp.experts"], strict=True):
            experts[chosen] += (count * gates.square() / stream.square().mean())[:, None, None] * x.outer(x)
    for path in paths:
        assert_close(dense[path].products, attention, rtol=1e-4, atol=1e-4)
    assert_close(routed.hessians(range(8), 32).products, experts, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("model_type", ["qwen3_moe", tiny.slow("gpt_oss"), tiny.slow("nemotron_h")])
def test_the_sums_of_several_experts_are_those_of_each_alone(model_type):
    runner, tokens = tiny.runner(tiny.shared(model_type)), tiny.tokens([40] * 4)
    for step in sweep(runner, [tokens], partial(gptq_budget, bits=4), "test"):
        if routed := gather_inputs(step, [], [tokens.attention_mask.float()])[1]:
            break
    module, counts = runner.experts_of(step.layer), routed.counts.tolist()
    assert max(counts) > 2 * gathered_rows(32) and len(set(counts)) > 2
    found = routed.hessians(range(3, 8), runner.weights.layout.shape.expert_width, module)
    for expert, products in enumerate(found.products, 3):
        rows, weights = (part.split(counts)[expert] for part in (routed.rows, routed.weights))
        inner = inner_activation(module, expert, routed.inputs.rows(rows))
        assert_close(products, (inner * weights[:, None]).T @ inner, rtol=1e-4, atol=1e-4)


def test_a_token_with_a_huge_stream_still_counts(checkpoint, tmp_path):
    def with_sink(name, tensor):
        return {name: tensor.index_fill(0, torch.tensor(70), 1e3) if "embed_tokens" in name else tensor}

    runner = tiny.runner(tiny.rewrite(tiny.copy(checkpoint("qwen3"), tmp_path / "model"), with_sink))
    tokens = tiny.tokens([9, 5])
    tokens.input_ids[:, 0] = 70
    _, routed = gather_inputs(Step(runner, range(1), list(runner.batches(tokens))), [], [tokens.attention_mask.float()])
    by_token = torch.zeros(14).index_add(0, routed.rows, routed.weights)
    assert all(1 / 160 < by_token[first] / by_token.median() < 1 for first in (0, 9))


def test_the_importance_matrix_is_the_diagonal_of_the_same_sums(checkpoint):
    runner, tokens = tiny.runner(checkpoint("qwen3"), batch_tokens=18), tiny.tokens([9, 5, 9])
    paths = ["self_attn.k_proj", "self_attn.o_proj"]
    step = Step(runner, range(1), list(runner.batches(tokens)))
    dense, _ = gather_inputs(step, paths, [3.0 * tokens.attention_mask])
    sums = squared_inputs(runner, [(tokens, 3)], None, "test")
    for path in paths:
        expected = torch.cat([dense[path].products.diagonal(), dense[path].sums[:1]])
        assert_close(sums[f"model.layers.0.{path}{INPUTS}"][0].float(), expected)
