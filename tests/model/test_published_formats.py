"""Checkpoints of compressed-tensors, ModelOpt, GPTQ and AWQ decode as their tools do, and are pruned bit for bit."""

import json
import re
from dataclasses import replace

import pytest
import torch
import transformers
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from torch.testing import assert_close

from winnow.errors import Unsupported, WinnowError
from winnow.evaluate.fidelity import final_states
from winnow.evaluate.inference.load import load_model
from winnow.model.checkpoint.weights import Weights
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.plan import LayerPlan, Plan
from winnow.prune.checkpoint.refit_files import write_refit_layer
from winnow.prune.methods.catalog import check_method

import conformance
import planning
import published_formats as formats
import tiny
from project import Project
from published_formats import CHANNEL, INT4, QUICK, SOURCES, twin

KEEP = [0, 2, 3, 4, 6, 7]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Return a function that gives a quantised model's weights. Copy the folder before changing it."""
    made = {}

    def make(name):
        if name not in made:
            model_type, quantise = SOURCES[name]
            plain = tiny.shared(model_type, **({} if name.startswith("fused m") else {"num_hidden_layers": 2}))
            made[name] = Weights(quantise(tiny.copy(plain, tmp_path_factory.mktemp("formats") / "source")))
        return made[name]

    return make


def pruning(weights, /, **layer_plan):
    layers = dict.fromkeys(weights.layout.moe_layers, LayerPlan(keep=KEEP, **layer_plan))
    return PlannedExperts(weights, Plan(experts=6, layers=layers))


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes()


def assert_runs_as(weights, stock):
    """Assert that both the layer runner and the model for generation give the stock model's logits."""
    expected = stock(**vars(conformance.TOKENS)).logits[conformance.REAL]
    runner = tiny.runner(weights.folder)
    streamed = runner.logits(final_states(runner, {"text": conformance.TOKENS}, "test")["text"])
    assert_close(streamed, expected, **conformance.CLOSE)
    whole = load_model(weights, tiny.compute())(**vars(conformance.TOKENS)).logits[conformance.REAL]
    assert_close(whole, expected, **conformance.CLOSE)


@pytest.mark.parametrize("name", SOURCES)
def test_every_tensor_is_decoded_as_its_tool_does(name, source):
    weights = source(name)
    expected = tiny.stored_tensors(twin(weights.folder))
    # ModelOpt's global scale is the reference's, inverted.
    assert_close({n: weights.read(n) for n in weights.map.tensors}, expected, rtol=3e-7 * ("modelopt" in name), atol=0)
    assert weights.layout.quantisation
    assert weights.layout.parameters == sum(tensor.numel() for tensor in expected.values())
    layer = weights.layout.moe_layers[0]
    assert_close(weights.experts(layer, [5, 1]), {role: t[[5, 1]] for role, t in weights.experts(layer).items()})


def test_awq_is_decoded_as_compressed_tensors_converts_it(source, tmp_path):
    awq = source("awq")
    converted = tiny.copy(awq.folder, tmp_path / "converted")
    converter = AutoAWQConverter(group_size=8)
    tensors = converter.process(tiny.stored_tensors(awq.folder))
    tiny.rewrite(converted, lambda *_: tensors)
    tiny.edit_json(converted / "config.json", quantization_config=converter.update_config(None).model_dump(mode="json"))
    weights = Weights(converted)
    assert weights.layout.quantisation == "compressed-tensors INT4"
    found, expected = ({n: read() for n, read in each.dequantised(torch.float32).items()} for each in (weights, awq))
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", SOURCES)
def test_pruning_keeps_the_survivors_bits_and_activation_scales(name, source, tmp_path):
    weights = source(name)
    pruned = planning.write(pruning(weights), tmp_path / "pruned")
    expected = {}
    for key, tensor in tiny.stored_tensors(weights.folder).items():
        if found := re.fullmatch(r"(.*experts\.)(\d+)(\..*)", key):
            if int(found[2]) in KEEP:
                expected[f"{found[1]}{KEEP.index(int(found[2]))}{found[3]}"] = tensor
        elif key.endswith("_linear.weight_shape"):
            expected[key] = torch.tensor([len(KEEP), *tensor[1:]])
        else:
            is_cut = tensor.ndim and re.search(r"\.experts\.|put_linear|\.gate\.|router\.(?!scale)", key)
            expected[key] = tensor[KEEP] if is_cut else tensor
    written = tiny.stored_tensors(pruned)
    assert {key: bits(tensor) for key, tensor in written.items()} == {key: bits(t) for key, t in expected.items()}
    assert Weights(pruned).config.get("quantization_config") == weights.config.get("quantization_config")


@pytest.mark.parametrize("name", [name if name in QUICK else tiny.slow(name) for name in SOURCES])
def test_a_pruned_model_runs_as_its_pruned_twin(name, source, tmp_path):
    weights = source(name)
    stock = tiny.load(planning.write(pruning(Weights(twin(weights.folder))), tmp_path / "plain"))
    assert_runs_as(Weights(planning.write(pruning(weights), tmp_path / "pruned")), stock)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("granitemoe", {"spelling": ("w1", "w3", "w2")}),
        ("llama4", {"transposed": True}),
        *(tiny.slow(model_type, {}) for model_type in ("gemma4", "qwen3_vl_moe", "qwen3_5_moe")),
    ],
)
def test_experts_that_a_quantiser_split_are_joined_again(model_type, options, tmp_path):
    """The weights lie on FP8's grid, so the quantised model is the stock one exactly."""
    plain = tiny.copy(tiny.shared(model_type), tmp_path / "plain")
    tiny.rewrite(plain, lambda name, tensor: {name: tensor.to(torch.float8_e4m3fn).float()})

    def doubled(_, matrix):
        return {"weight": (2 * matrix).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(0.5)}, matrix

    split = formats.split_experts(tiny.copy(plain, tmp_path / "split"), **options)
    weights = Weights(formats.quantise_linears(split, doubled, {"quant_method": "fp8"}))
    assert any(".experts.7." in name for name in weights.headers)
    stock = tiny.load(planning.write(pruning(Weights(plain)), tmp_path / "plain-pruned"))
    assert_runs_as(Weights(planning.write(pruning(weights), tmp_path / "pruned")), stock)


@pytest.mark.parametrize("name", ["fp8 by channel", "fp8 by block", "fused fp8"])
def test_a_merge_in_fp8_is_the_rounded_mean(name, source, tmp_path):
    weights, groups = source(name), [[0, 1], [2], [3], [4, 5], [6], [7]]
    check_method(weights.layout, "hc_smoe")
    planned = pruning(weights, groups=groups, weights=[[1 / len(group)] * len(group) for group in groups])
    old, new = weights.experts(1), Weights(planning.write(planned, tmp_path / "merged")).experts(1)
    for role in ("gate_up", "down"):
        assert_close(new[role][3], old[role][4:6].mean(0), rtol=2**-4, atol=1e-5)  # half a step of E4M3
        assert torch.equal(new[role][4], old[role][6])


@pytest.mark.parametrize("name", ["fp8 by channel", "fp8 by tensor, static", "fused fp8"])
def test_a_refit_in_fp8_is_stored_as_it_was_rounded_and_keeps_activation_scales(name, source, tmp_path):
    weights = source(name)
    check_method(weights.layout, "reap+refit")
    planned = pruning(weights)
    drawn = torch.randn(planned.layer(1)["down"].shape, generator=torch.Generator().manual_seed(0))
    rounded = weights.rounded(1, "down", drawn)
    assert_close(rounded, drawn, rtol=2**-4, atol=1e-4)
    for layer in planned.plan.layers:
        write_refit_layer(planned, tmp_path, layer, {"down": rounded} if layer == 1 else {})
    refit = planning.write(replace(planned, refit_folder=tmp_path), tmp_path / "refit")
    assert_close(Weights(refit).experts(1)["down"], rounded, rtol=1e-6, atol=0)
    before, after = tiny.stored_tensors(planning.write(planned, tmp_path / "pruned")), tiny.stored_tensors(refit)
    assert {key: bits(t)[:2] for key, t in after.items()} == {key: bits(t)[:2] for key, t in before.items()}
    changed = [key for key in before if bits(before[key]) != bits(after[key])]
    assert all(re.search(r"layers\.1\..*(down_proj|w2|output_linear)\.weight(_scale)?$", key) for key in changed)


@pytest.mark.parametrize(
    ("name", "method", "reason"),
    [
        ("awq", "hc_smoe", "its experts are in AWQ INT4"),
        ("gptq v2", "reap+refit", "its experts are in GPTQ INT4"),
        ("modelopt", "reap+refit", "its experts are in ModelOpt NVFP4"),
        ("nvfp4, fp8 attention", "hc_smoe", "its experts are in compressed-tensors NVFP4"),
        ("fp8 by tensor, static", "hc_smoe", "activation scales were calibrated"),
        ("fused modelopt fp8", "reap+refit", "share one FP8 scale"),
    ],
)
def test_new_weights_that_the_format_cannot_take_are_refused_from_the_layout(name, method, reason, source):
    check_method(source(name).layout, "reap")
    with pytest.raises(WinnowError, match=f"{reason}.*start from the unquantised model"):
        check_method(source(name).layout, method)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "method"), [("gptq v2", "reconstruct"), ("fp8 by channel", "hc_smoe+refit")])
def test_a_run_measures_a_quantised_original(name, method, source, tmp_path):
    project = Project(tmp_path, source(name).folder)
    project.make(method=method)
    _, smaller = project.summary()
    assert float(smaller["kl"]) > 0
    layout = Weights(project.results / smaller["checkpoint"]).layout
    assert (layout.experts, layout.quantisation) == (6, source(name).layout.quantisation)


@pytest.mark.parametrize("name", ["fp8 by channel", "int4"])
def test_the_stock_loader_takes_a_pruned_compressed_tensors_checkpoint(name, source, tmp_path):
    weights = source(name)
    pruned = planning.write(pruning(weights), tmp_path / "pruned")
    stock = tiny.load(pruned, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    assert_runs_as(Weights(pruned), stock)


def scheme(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "settings", "fault"),
    [
        ("awq", {"version": "gemv"}, "packed for gemv"),
        ("awq", {"group_size": 16}, "is not AWQ INT4 in groups of 16"),
        ("awq", {"quant_method": "gptq"}, "is not GPTQ INT4"),
        ("gptq v2", {"bits": 3}, "have 3 bits"),
        ("gptq v2", {"checkpoint_format": "marlin"}, "packed for marlin"),
        ("modelopt", {"quantized_layers": {"lm_head": {"quant_algo": "W4A8_AWQ"}}}, "ModelOpt's W4A8_AWQ"),
        ("int4", {"transform_config": {"config_groups": {"u": {}}}}, "rotates weights"),
        ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "stored as sparse-24-bitmask"),
        ("int4", scheme(**INT4, symmetric=False), "is not .* with zero points"),
        ("int4", scheme(**INT4, actorder="group"), "is not .* with g_idx"),
        ("int4", scheme(**INT4 | {"num_bits": 2}), "2-bit int by group of 8"),
        ("fp8 by block", scheme(**CHANNEL), "is not float8 with a scale per channel"),
    ],
)
def test_other_variants_are_refused_by_name(name, settings, fault, source, tmp_path):
    folder = tiny.copy(source(name).folder, tmp_path / "model")
    tiny.edit_json(folder / "config.json", quantization_config=source(name).config["quantization_config"] | settings)
    with pytest.raises(Unsupported, match=fault):
        Weights(folder)


def test_a_spare_bias_that_is_not_zero_is_refused(source, tmp_path):
    folder = tiny.copy(source("gptq with spare biases").folder, tmp_path / "model")
    tiny.rewrite(folder, lambda name, tensor: {name: tensor + 1 if name.endswith("3.w2.bias") else tensor})
    with pytest.raises(WinnowError, match=r"experts\.3\.w2\.bias .* is not zero"):
        Weights(folder).experts(0)


def test_a_pattern_for_single_experts_is_refused_in_modelopts_file_too(source, tmp_path):
    folder = tiny.copy(source("modelopt, undeclared").folder, tmp_path / "model")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"exclude_modules": ["*experts.3*"]}}))
    with pytest.raises(WinnowError, match=r"hf_quant_config\.json picks experts by the pattern"):
        _ = Weights(folder).layout


def test_modelopts_file_follows_the_pruning(source, tmp_path):
    def excluding(*experts):
        return {"quantization": {"exclude_modules": [f"model.layers.0.mlp.experts.{n}.up_proj" for n in experts]}}

    folder = tiny.copy(source("modelopt, undeclared").folder, tmp_path / "model")
    (folder / "hf_quant_config.json").write_text(json.dumps(excluding(1, 6)))
    pruned = planning.write(pruning(Weights(folder)), tmp_path / "pruned")
    assert json.loads((pruned / "hf_quant_config.json").read_text()) == excluding(4)
