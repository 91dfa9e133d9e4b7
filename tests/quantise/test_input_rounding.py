"""An `fp8` checkpoint is measured as vLLM computes it, with the inputs of its matrices rounded too."""

import json
from dataclasses import replace
from types import MethodType

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from torch import nn

from winnow.data.tokens import Tokens
from winnow.engine.runner import LayerRunner
from winnow.evaluate.fidelity import final_states
from winnow.evaluate.inference.load import load_model
from winnow.model.architecture.config import fp8_input_group
from winnow.model.architecture.stock import stock_config
from winnow.model.checkpoint.weights import Weights
from winnow.quantise.containers.write import write_quantised
from winnow.store.saves import Saves

import tiny
from project import Project

TOKENS = tiny.tokens([24] * 4)
ROUNDING = replace(tiny.compute(), rounds_inputs=True)


def served(folder, rounds=True):
    """Return the stock model with compressed-tensors' rounding of inputs, and a plain loop over the experts."""
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    scheme = QuantizationArgs(**next(iter(settings["config_groups"].values()))["input_activations"])
    weights = Weights(folder)
    state = {name: read() for name, read in weights.dequantised(torch.float32).items()}
    model = tiny.load(None, type(weights.architecture.model), config=stock_config(weights.config), state_dict=state)

    def rounded(rows):
        tokens = rows.reshape(1, -1, rows.shape[-1])
        scale, zero = compute_dynamic_scales_and_zp(tokens, scheme, None)
        return fake_quantize(tokens, scale, zero, scheme).view_as(rows) if rounds else rows

    def run_experts(experts, hidden, index, gates):
        output = torch.zeros_like(hidden)
        for expert in range(experts.num_experts):
            rows, places = (index == expert).nonzero().T
            if len(rows):
                first = (
                    rounded(hidden[rows]) @ (experts.gate_up_proj if experts.has_gate else experts.up_proj)[expert].T
                )
                gate, up = first.chunk(2, -1) if experts.has_gate else (first, 1)
                output[rows] += (
                    rounded(experts.act_fn(gate) * up) @ experts.down_proj[expert].T * gates[rows, places, None]
                )
        return output

    stored = tiny.stored_tensors(folder)
    for name, module in model.named_modules():
        if hasattr(module, "has_gate"):
            module.forward = MethodType(run_experts, module)
        elif isinstance(module, nn.Linear) and any(
            key.endswith(f"{name.partition('.')[2] or name}.weight_scale") for key in stored
        ):
            module.register_forward_pre_hook(lambda _, inputs: (rounded(inputs[0]),))
    return lambda tokens: model(tokens.input_ids, use_cache=False).logits[tokens.attention_mask.bool()]


def typical_error(found, expected):
    """Return the median over tokens, since float32's noise tips a few inputs over to the next FP8 value."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


@pytest.mark.parametrize("model_type", ["qwen3_moe", tiny.slow("nemotron_h"), tiny.slow("deepseek_v3")])
def test_the_runner_and_the_whole_model_round_inputs_as_compressed_tensors_does(model_type, tmp_path):
    write_quantised(tiny.runner(tiny.shared(model_type)), "fp8", [], tmp_path, Saves())
    expected, weights = served(tmp_path)(TOKENS), Weights(tmp_path)
    runner = LayerRunner(weights, ROUNDING, tmp_path / "scratch")
    assert typical_error(runner.logits(final_states(runner, {"": TOKENS}, "test")[""]), expected) < 1e-5
    assert typical_error(load_model(weights, ROUNDING)(TOKENS.input_ids).logits.flatten(0, 1), expected) < 1e-5
    assert typical_error(served(tmp_path, rounds=False)(TOKENS), expected) > 1e-3


def test_inputs_are_rounded_by_group_where_the_weights_are_in_blocks(tmp_path):
    write_quantised(tiny.runner(tiny.shared("qwen3_moe")), "fp8", [], tmp_path, Saves())
    by_token, config = served(tmp_path)(TOKENS), json.loads((tmp_path / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] |= {"strategy": "group", "group_size": 8}
    tiny.edit_json(tmp_path / "config.json", **config)
    found = load_model(Weights(tmp_path), ROUNDING)(TOKENS.input_ids).logits.flatten(0, 1)
    assert typical_error(found, served(tmp_path)(TOKENS)) < 1e-5 and typical_error(found, by_token) > 1e-3
    deepseek = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    schemes = ({"quantization_config": deepseek | {"activation_scheme": name}} for name in ("dynamic", "static"))
    assert list(map(fp8_input_group, schemes)) == [128, None]


def test_the_summarys_kl_is_that_of_the_served_model(tmp_path):
    source = tiny.save("qwen3", tmp_path / "model")
    project = Project(tmp_path, source)
    project.make(format="fp8", ratio=0, dtype="float32")
    row = project.summary()[1]
    folder, tokens = (
        project.results / row["checkpoint"],
        Tokens.load(next(project.results.glob("heldout/*.safetensors"))),
    )
    original = tiny.load(source)(tokens.input_ids).logits[tokens.attention_mask.bool()].log_softmax(-1)
    as_served, of_weights = (
        (original.exp() * (original - served(folder, rounds)(tokens).log_softmax(-1))).sum(-1).mean().item()
        for rounds in (True, False)
    )
    assert float(row["kl"]) == pytest.approx(as_served, rel=0.02) and as_served > 1.1 * of_weights

    project.make(format="fp8", ratio=0, dtype="float32", compare=tiny.copy(folder, tmp_path / "other"))
    assert [other["kl"] for other in project.summary() if other["method"] == "compare"] == [row["kl"]]
