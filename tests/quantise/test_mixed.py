"""`format=mixed` gives 8 bits to the layers that matter most, and compressed-tensors reads it as Winnow does."""

import json

import pytest
import torch
from compressed_tensors.compressors import unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import match_name
from torch.testing import assert_close

from winnow.model.checkpoint.weights import Weights
from winnow.prune.methods.calibration import Weighted
from winnow.quantise.containers.compressed_tensors.mixed import Part, added_bytes
from winnow.quantise.containers.write import write_quantised
from winnow.store.saves import Saves

import tiny

SENSITIVITIES = {"experts.0.up": 1, "experts.1.down": 9, "experts.2.up": 2, "model.layers.2.self_attn.v_proj": 5}
SENSITIVITIES |= {"model.layers.0.self_attn.q_proj": 1e-3}


@pytest.mark.parametrize("model_type", ["qwen3_moe", tiny.slow("granitemoe")])
def test_the_most_sensitive_parts_get_8_bits_and_the_config_names_just_those(model_type, tmp_path):
    widths = {"moe_intermediate_size" if model_type == "qwen3_moe" else "intermediate_size": 32}
    source = tiny.shared(model_type, num_hidden_layers=3, **widths)
    targets = tiny.targets(tiny.weights(source).map, "mixed")
    added = added_bytes(targets, 8)
    budget = targets.predicted_bytes(8) + added[Part(1, True)] + added[Part(2, False)]
    given = ([Weighted.evenly(tiny.tokens([48] * 8))], tmp_path, Saves())
    record = write_quantised(tiny.runner(source), "mixed", *given, budget=budget, sensitivities=SENSITIVITIES)
    assert record["scheme"]["layers_in_8_bits"] == {"experts": [1], "dense": [2]} and record["runtimes"] == ["vllm"]
    assert 0.98 * budget < record["size_bytes"] <= budget

    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    narrow, wide = QuantizationConfig.model_validate(settings).config_groups.values()
    stored, written, widened = tiny.stored_tensors(tmp_path), Weights(tmp_path), set()
    for module in (name.removesuffix(".weight_packed") for name in stored if name.endswith("_packed")):
        scheme = (wide if any(match_name(module, target) for target in wide.targets) else narrow).weights
        packed, shape, scales = (stored[f"{module}.weight_{leaf}"] for leaf in ("packed", "shape", "scale"))
        assert packed.shape[1] * 32 == shape[1] * scheme.num_bits
        codes = unpack_from_int32(packed, scheme.num_bits, torch.Size(shape))
        assert_close(written.read(f"{module}.weight"), codes * scales.repeat_interleave(scheme.group_size, 1))
        widened |= {(module.split(".")[2], ".experts." in module)} if scheme.num_bits == 8 else set()
    assert widened == {("1", True), ("2", False)}
    assert not any(
        match_name(name, t)
        for t in wide.targets
        for name in ("mtp.layers.1.mlp.experts.0.up_proj", "model.layers.12.self_attn.q_proj")
    )
    if model_type == "qwen3_moe":
        # Not the down projections, which also change to make up for earlier layers.
        before, after = ([each.experts(layer)["gate_up"] for layer in (0, 1)] for each in (Weights(source), written))
        errors = [float((new - old).norm() / old.norm()) for old, new in zip(before, after, strict=True)]
        assert errors[1] < 0.01 < 0.05 < errors[0]
