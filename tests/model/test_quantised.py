"""Quantised models are read as their dequantised selves, and written in the same format."""

import json
import re
from functools import partial

import pytest
import torch
import transformers

from winnow.errors import WinnowError
from winnow.model.checkpoint.weights import Weights
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.plan import LayerPlan, Plan
from winnow.prune.methods.catalog import check_method

import conformance
import planning
import quantisers
import tiny

KEEP = [0, 2, 3, 4, 6, 7]
SOURCES = {
    "fp8, separate": ("deepseek_v3", {}, quantisers.block_fp8),
    "fp8, fused": ("qwen3_vl_moe", {}, quantisers.block_fp8),
    "mxfp4": ("gpt_oss", {"intermediate_size": 64}, quantisers.mxfp4),
    "int4": ("deepseek_v3", {}, quantisers.int4),
    "int4 with zero points": ("qwen3_moe", {}, partial(quantisers.int4, symmetric=False)),
}


def quantised(name, folder):
    model_type, changes, quantise = SOURCES[name]
    return quantise(tiny.synthetic(model_type, folder / "source", num_hidden_layers=2, **changes))


def written(source, folder, **layer_plan):
    weights = Weights(source)
    layers = dict.fromkeys(weights.layout.moe_layers, LayerPlan(keep=KEEP, **layer_plan))
    return planning.write(PlannedExperts(weights, Plan(experts=6, layers=layers)), folder)


def bits(tensors, name, expert):
    """Return the type and bytes of one expert's share of a tensor, whether that is stored apart or fused."""
    separate_name = re.sub(r"experts\.\d+", f"experts.{expert}", name)
    tensor = tensors[separate_name] if re.search(r"experts\.\d+", name) else tensors[name][expert]
    return tensor.dtype, tensor.flatten().view(torch.uint8).tolist()


@pytest.mark.parametrize("name", SOURCES)
def test_a_quantised_model_conforms_as_its_dequantised_self(name, tmp_path):
    source = quantised(name, tmp_path)
    layers = planning.evidence(source, conformance.TOKENS)
    conformance.check_pruning(source, layers, tmp_path, quantisers.load)
    layout, stored = Weights(source).layout, tiny.stored_tensors(source)
    assert layout.parameters == sum(tensor.numel() for tensor in quantisers.dequantised(stored).values())
    assert layout.size_bytes == sum(tensor.nbytes for tensor in stored.values())


@pytest.mark.parametrize("name", SOURCES)
def test_pruning_changes_no_surviving_bit(name, tmp_path):
    source = quantised(name, tmp_path)
    before, after = tiny.stored_tensors(source), tiny.stored_tensors(written(source, tmp_path / "pruned"))
    of_experts = [name for name in after if ".experts." in name]
    assert any(tensor.dtype != torch.float32 for name, tensor in after.items() if name in of_experts)
    for name in of_experts:
        assert [bits(after, name, slot) for slot in range(6)] == [bits(before, name, expert) for expert in KEEP]
    for name in after.keys() - of_experts:
        if not re.search(r"\.(gate|router)\.", name):
            assert torch.equal(after[name].view(torch.uint8), before[name].view(torch.uint8))


@pytest.mark.parametrize("name", ["fp8, separate", "fp8, fused"])
def test_a_merge_in_fp8_is_the_rounded_mean_and_leaves_the_others_alone(name, tmp_path):
    source = quantised(name, tmp_path)
    groups = [[0, 1], [2], [3], [4, 5], [6], [7]]
    merged = written(
        source, tmp_path / "merged", groups=groups, weights=[[1 / len(group)] * len(group) for group in groups]
    )
    old, new = (quantisers.load(folder).get_decoder().layers[1].mlp.experts for folder in (source, merged))
    for matrix in ("gate_up_proj", "down_proj"):
        mean = getattr(old, matrix)[4:6].mean(0)
        torch.testing.assert_close(getattr(new, matrix)[3], mean, rtol=2**-4, atol=1e-5)  # half a step of E4M3
    before, after = tiny.stored_tensors(source), tiny.stored_tensors(merged)
    for name in (name for name in after if ".experts." in name):
        assert bits(after, name, 4) == bits(before, name, 6)
        assert bits(after, name, 0)[0] == bits(before, name, 0)[0]


def test_new_scales_are_powers_of_two_where_the_config_says_so(tmp_path):
    source = quantisers.block_fp8(tiny.synthetic("qwen3_moe", tmp_path), scale_fmt="ue8m0")
    _, scales = Weights(source).encoded("model.layers.0.mlp.experts.0.up_proj.weight", torch.randn(16, 32))
    assert (scales.frexp().mantissa == 0.5).all()


@pytest.mark.parametrize("name", ["mxfp4", "int4"])
@pytest.mark.parametrize("method", ["hc_smoe", "reap+refit"])
def test_new_weights_in_four_bits_are_refused_from_the_layout(name, method, tmp_path):
    with pytest.raises(WinnowError, match="start from the unquantised model"):
        check_method(Weights(quantised(name, tmp_path)).layout, method)


def test_the_stock_loader_takes_a_pruned_mxfp4_checkpoint(tmp_path):
    pruned = written(quantised("mxfp4", tmp_path), tmp_path / "pruned")
    stock = tiny.load(pruned, quantization_config=transformers.Mxfp4Config(dequantize=True))
    torch.testing.assert_close(stock.state_dict(), quantisers.load(pruned).state_dict())


def test_experts_named_in_the_config_are_renumbered(tmp_path):
    module = "model.layers.1.mlp.experts.{}.down_proj".format
    source = quantisers.block_fp8(tiny.synthetic("qwen3_moe", tmp_path / "source"), ["lm_head", module(1), module(6)])
    pruned = written(source, tmp_path / "pruned")
    settings = json.loads((pruned / "config.json").read_text())["quantization_config"]
    assert settings["modules_to_not_convert"] == ["lm_head", module(4)]
    assert tiny.stored_tensors(pruned)[f"{module(4)}.weight"].dtype == torch.float32


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with bitsandbytes"),
        ({"quant_method": "awq"}, "is not AWQ INT4"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "not float8 with a scale per tensor"),
        ({"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}, "format is mxfp4-pack-quantized"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "a scale per 128 × 128"),
        (None, "is not .* float8 with a scale per tensor"),
    ],
)
def test_other_formats_are_refused_by_name(settings, fault, tmp_path):
    source = quantised("fp8, separate", tmp_path)
    tiny.edit_json(source / "config.json", quantization_config=settings)
    with pytest.raises(WinnowError, match=fault):
        Weights(source)
