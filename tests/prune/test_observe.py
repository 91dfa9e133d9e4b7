"""Observation equals a token-by-token computation, however the tokens are batched."""

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.evaluate.fidelity import final_states
from winnow.model.checkpoint.weights import Weights
from winnow.model.tensors.files import write_tensors
from winnow.prune.observe.observer import observe
from winnow.prune.observe.store import read_probe, read_routed, read_statistics, stored_form
from winnow.prune.observe.watch import measure_by_expert, watching

import reference
import tiny
from paths import STORED

PADDED, PACKED = [16, 3, 9, 1, 12], [16] * 5


def observed(folder, tokens, probe_size=20, **machine):
    layers = observe(tiny.runner(folder, **machine), [tokens], probe_size, 0)
    return {seen.layer: (seen.statistics, seen.probe) for seen in layers}


def assert_same(first, second):
    assert_close(vars(first), vars(second), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("lengths", [PADDED, PACKED], ids=["padded", "packed"])
def test_statistics_equal_a_token_by_token_computation(any_checkpoint, lengths):
    tokens = tiny.tokens(lengths)
    layers, expected = observed(any_checkpoint, tokens), reference.expert_records(tiny.load(any_checkpoint), tokens)
    assert list(layers) == list(expected)
    for index, (statistics, _) in layers.items():
        for expert, records in enumerate(expected[index]):
            slow = {
                "count": len(records),
                "gate_sum": sum(g for g, _ in records),
                "norm_sum": sum(f.norm() for _, f in records),
                "gated_norm_sum": sum(g * f.norm() for g, f in records),
                "gated_energy_sum": sum(g**2 * f.dot(f) for g, f in records),
                "output_sum": sum((f for _, f in records), torch.zeros(statistics.output_sum.shape[1])),
                "max_activation": max((f.abs().max() for _, f in records), default=0),
            }
            assert_close(
                {name: values[expert].double() for name, values in vars(statistics).items()},
                {name: torch.as_tensor(value).double() for name, value in slow.items()},
                rtol=1e-4,
                atol=1e-4,
            )


def test_a_selection_bias_counts_although_the_logits_disagree(checkpoint):
    tokens, model = tiny.tokens(PACKED), tiny.load(checkpoint("glm"))
    inputs = torch.stack([x for x, _, _ in reference.routed_tokens(model, tokens)[1]])
    by_logits = (inputs @ tiny.moe_blocks(model)[1][0].weight.T).topk(2).indices
    assert (by_logits == tiny.FAVOURED_EXPERT).sum() < tokens.count * 0.7
    assert observed(checkpoint("glm"), tokens)[1][0].count[tiny.FAVOURED_EXPERT] == tokens.count


@pytest.mark.parametrize(
    ("width", "machine"),
    [(40, {"batch_tokens": 1000}), (16, {"batch_tokens": 1})],
    ids=["more padding", "one sequence a batch"],
)
def test_padding_and_batching_change_nothing(any_checkpoint, width, machine):
    usual = observed(any_checkpoint, tiny.tokens(PADDED))
    for index, parts in observed(any_checkpoint, tiny.tokens(PADDED, width), **machine).items():
        for part, usual_part in zip(parts, usual[index], strict=True):
            assert_same(part, usual_part)


def test_stored_sources_add_up_to_their_union_in_any_order(checkpoint, tmp_path):
    tokens, paths = tiny.tokens(PADDED), [tmp_path / "a", tmp_path / "b"]
    for path, part in zip(paths, (tokens[:2], tokens[2:]), strict=True):
        write_tensors(path, stored_form(2, *observed(checkpoint("qwen3"), part)[2]))
    whole = observed(checkpoint("qwen3"), tokens)[2][0]
    for order in (paths, paths[::-1]):
        assert_same(read_statistics(dict.fromkeys(order, 1), 2), whole.times(1))
    assert read_probe(dict.fromkeys(paths, 1), 2).weight.sum() == pytest.approx(tokens.count)

    thrice = Tokens.join([tokens[:2]] * 3 + [tokens[2:]])
    weights = dict(zip(paths, (3, 1), strict=True))
    assert_same(read_statistics(weights, 2), observed(checkpoint("qwen3"), thrice)[2][0].times(1))
    assert read_probe(weights, 2).weight.sum() == pytest.approx(thrice.count)
    assert read_routed(weights, 2) == whole.count.tolist()


@pytest.mark.parametrize("source", ["a", "b"])
def test_an_earlier_releases_statistics_and_probes_open_and_equal_new_ones(source):
    stored = STORED
    (tokens,), (path,) = (
        (stored / "5fe4d2b/results" / folder).glob(f"{source}-*.safetensors") for folder in ("tokens", "statistics")
    )
    layers = list(observe(tiny.runner(stored / "inputs/model"), [Tokens.load(tokens)], 64, 42))
    assert len(layers) == 2
    for seen in layers:
        assert_same(read_statistics({path: 1}, seen.layer), seen.statistics.times(1))
        assert_same(read_probe({path: 1}, seen.layer), seen.probe)


def test_the_probe_is_a_fixed_number_of_real_inputs_with_a_sequence_start(checkpoint):
    model = tiny.load(checkpoint("granite"))
    for lengths in ([30, 20, 30], [30, 20, 30] * 4):
        tokens = tiny.tokens(lengths)
        probe = observed(checkpoint("granite"), tokens, probe_size=64)[2][1]
        inputs = torch.stack([x for x, _, _ in reference.routed_tokens(model, tokens)[2]])
        distance = (probe.inputs[:, None] - inputs).norm(dim=-1)
        starts = torch.tensor([0, *lengths[:-1]]).cumsum(0)
        assert len(probe.inputs) == 64
        assert distance.amin(1).max() < 1e-4
        assert distance[:, starts].min() < 1e-4


def test_a_failed_batch_leaves_no_trace(checkpoint):
    model, tokens = tiny.load(checkpoint("granite")), tiny.tokens([4])
    architecture, layers = Weights(checkpoint("granite")).architecture, dict(enumerate(model.model.layers))
    watch = watching(architecture, layers, tokens.attention_mask, torch.ones(1, 4), measure_by_expert)
    with pytest.raises(RuntimeError, match="stop"), watch as seen:
        layers[0].block_sparse_moe(torch.randn(1, 4, 32))
        raise RuntimeError("stop")
    assert model.config._experts_implementation == "eager"
    model(tiny.tokens([7, 7]).input_ids)
    assert seen == {}


def test_the_runner_gives_the_stock_logits(any_checkpoint):
    tokens, runner = tiny.tokens(PADDED), tiny.runner(any_checkpoint, batch_tokens=1000)
    expected = tiny.load(any_checkpoint)(**vars(tokens)).logits[tokens.attention_mask.bool()]
    assert_close(runner.logits(final_states(runner, {"text": tokens}, "test")["text"]), expected, rtol=1e-4, atol=1e-4)


def test_a_router_bias_is_not_rounded_in_bfloat16(checkpoint):
    layer = tiny.runner(checkpoint("glm"), dtype=torch.bfloat16).layer(1)
    stored = tiny.stored_tensors(checkpoint("glm"))["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert layer.mlp.experts.down_proj.dtype == torch.bfloat16
    assert torch.equal(layer.mlp.gate.e_score_correction_bias, stored)


def test_nan_activations_name_the_layer(checkpoint, tmp_path):
    folder = tiny.copy(checkpoint("granite"), tmp_path / "model")
    tensors = tiny.stored_tensors(checkpoint("granite"))
    tensors["model.layers.1.input_layernorm.weight"] = torch.full((32,), 3e38)  # finite, but it overflows
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(WinnowError, match=r"Layer 1 .* NaN"):
        observed(folder, tiny.tokens(PADDED))
