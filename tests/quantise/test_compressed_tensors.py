"""A quantised checkpoint loads in stock transformers, has the predicted size, and is near the model it came from."""

import json
import re
from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

from winnow.errors import WinnowError
from winnow.evaluate.fidelity import final_states
from winnow.model.checkpoint.weights import Weights
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.plan import LayerPlan, Plan
from winnow.prune.checkpoint.write import write_checkpoint
from winnow.prune.methods.calibration import Weighted
from winnow.quantise import calibrated, formats, layer
from winnow.quantise.containers.compressed_tensors.granite import AsMixtral
from winnow.quantise.containers.write import write_quantised
from winnow.quantise.memory import quantise_needs
from winnow.store.saves import Saves

import quantisers
import tiny
from peak_memory import PeakMemory

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

FORMATS = [name for name, row in formats.FORMATS.items() if row.preset and not row.fills_budget]
CALIBRATION = tiny.tokens([48, 40] * 16)
SOURCES = [Weighted.evenly(CALIBRATION[::2]), Weighted.evenly(CALIBRATION[1::2], 2)]
HELDOUT = tiny.tokens([24] * 8, seed=1)
WIDE = {"hidden_size": 64, "intermediate_size": 32}


def quantise(source, format, folder, saves=None, original=None, **machine):
    original = original and tiny.runner(original, **machine)
    return write_quantised(tiny.runner(source, **machine), format, SOURCES, folder, saves or Saves(), original=original)


def stock_logits(folder):
    is_quantised = "quantization_config" in json.loads((folder / "config.json").read_text())
    options = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)} if is_quantised else {}
    model = torch.nn.Module.float(tiny.load(folder, **options))  # NVFP4 experts are decoded to bfloat16
    return model(input_ids=HELDOUT.input_ids, use_cache=False).logits.flatten(0, 1)


def winnow_logits(folder):
    runner = tiny.runner(folder, batch_tokens=1024)
    return runner.logits(final_states(runner, {"": HELDOUT}, "test")[""])


def kl(original, other):
    return (original.softmax(-1) * (original.log_softmax(-1) - other.log_softmax(-1))).sum(-1).mean()


def prune(source, folder, keep=(0, 2, 3, 5, 6, 7), **mtp):
    weights = Weights(source)
    layers = {index: LayerPlan(keep=list(keep)) for index in weights.layout.moe_layers}
    write_checkpoint(PlannedExperts(weights, Plan(experts=len(keep), layers=layers, **mtp)), folder, {"settings": {}})
    return folder


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def check(source, format, folder, in_stock=True):
    record = quantise(source, format, folder)
    logits, original = winnow_logits(folder), winnow_logits(source)
    if in_stock and "transformers" in record["runtimes"]:
        assert_close(stock_logits(folder), logits, rtol=1e-4, atol=1e-4)
    assert 0 < kl(original, logits) < (0.1 if format == "fp8" else 0.4) * kl(original, original.roll(1, 0))
    assert record["size_bytes"] == sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    assert 1 <= tiny.targets(Weights(source).map, format).predicted_bytes(8) / record["size_bytes"] < 1.02
    assert record["parameters"] == Weights(source).layout.parameters
    return record


@pytest.mark.parametrize(
    ("name", "format"),
    [
        (name, format) if place == number else tiny.slow(name, format)
        for number, name in enumerate(("glm", "granite", "qwen3"))
        for place, format in enumerate(FORMATS)
    ],
)
def test_stock_transformers_gives_the_logits_that_winnow_reads(checkpoint, name, format, tmp_path):
    record = check(checkpoint(name), format, tmp_path)
    assert ("transformers" in record["runtimes"]) == (format != "nvfp4")
    assert not [name for name in record["unquantised"] if "_proj" in name or ".experts." in name]
    assert {"model.embed_tokens.weight", "model.norm.weight"} < set(record["unquantised"])
    assert (tmp_path / "tokenizer.json").read_bytes() == (checkpoint(name) / "tokenizer.json").read_bytes()
    if name != "granite":
        before, after = tiny.stored_tensors(checkpoint(name)), tiny.stored_tensors(tmp_path)
        plain = [key for key in before if "_proj" not in key]
        assert any(key.endswith("mlp.gate.weight") for key in plain)
        assert all(torch.equal(before[key], after[key]) for key in plain)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "model_type", ["deepseek_v3", "deepseek_v4", "gemma4_text", "mixtral", "nemotron_h", "qwen3_5_moe", "qwen3_next"]
)
def test_other_families(model_type, format, tmp_path):
    source = tiny.shared(model_type, **({"moe_intermediate_size": 32} if model_type == "gemma4_text" else {}))
    runtimes = check(source, format, tmp_path)["runtimes"]
    assert ("transformers" in runtimes) == (model_type != "gemma4_text" and format != "nvfp4")


def test_int4_loads_without_options_and_is_laid_out_for_vllm(tmp_path):
    source = tiny.save("granite", tmp_path / "source", "bfloat16", num_hidden_layers=1, **WIDE)
    record = quantise(source, "int4", folder := tmp_path / "int4")
    assert record["runtimes"] == ["vllm", "transformers"] and record["scheme"] == {"preset": "W4A16", "group_size": 32}
    logits = winnow_logits(folder)
    assert_close(stock_logits(folder), logits, atol=1e-4, rtol=1e-4)
    in_bfloat16 = transformers.AutoModelForCausalLM.from_pretrained(folder)(HELDOUT.input_ids).logits.flatten(0, 1)
    assert kl(logits, in_bfloat16.float()) < 0.1 * kl(winnow_logits(source), logits)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert {"lm_head", "model.layers.0.block_sparse_moe.gate"} < set(settings["ignore"])
    stem = "model.layers.0.block_sparse_moe.experts.7.w2.weight"
    stored = {name: (t.dtype, *t.shape) for name, t in tiny.stored_tensors(folder).items() if name.startswith(stem)}
    assert stored == {
        f"{stem}_packed": (torch.int32, 64, 4),
        f"{stem}_scale": (torch.bfloat16, 64, 1),
        f"{stem}_shape": (torch.int64, 2),
    }


def test_matrices_that_vllm_fuses_share_a_global_scale(checkpoint, tmp_path):
    def unequal(name, tensor):
        return {name: tensor * (8 if "k_proj" in name or "up_proj" in name else 1)}

    quantise(tiny.rewrite(tiny.copy(checkpoint("qwen3"), tmp_path / "source"), unequal), "nvfp4", tmp_path / "nvfp4")
    scales = {name: float(t) for name, t in tiny.stored_tensors(tmp_path / "nvfp4").items() if "global" in name}
    for name, scale in scales.items():
        assert scale == scales[re.sub("[kv]_proj", "q_proj", name).replace("up_proj", "gate_proj")]
    attention = "model.layers.0.self_attn.{}_proj.weight_global_scale"
    assert 1 < scales[attention.format("q")] < scales[attention.format("o")]


@pytest.mark.parametrize("is_tied", [True, False])
def test_granite_as_mixtral_is_the_same_function(is_tied, tmp_path):
    changes = {"tie_word_embeddings": is_tied, "attention_multiplier": 0.1, "rms_norm_eps": 0.1}
    granite = tiny.load(tiny.save("granite", tmp_path, **changes))
    conversion = AsMixtral(granite.config)
    config = transformers.MixtralConfig.from_dict(conversion.config(json.loads((tmp_path / "config.json").read_text())))
    state = {
        name.replace("block_sparse_moe", "mlp").replace("router", "gate"): tensor
        * conversion.factor(name.replace("down_proj", "0.w2.weight"))
        for name, tensor in granite.state_dict().items()
    }
    (mixtral := transformers.MixtralForCausalLM(config).eval()).load_state_dict(state)
    assert_close(mixtral(HELDOUT.input_ids).logits, granite(HELDOUT.input_ids).logits, rtol=1e-4, atol=1e-5)


def test_calibration_beats_plain_rounding(checkpoint, tmp_path, monkeypatch):
    source = checkpoint("granite")
    quantise(source, "int4", tmp_path / "gptq")
    monkeypatch.setattr(layer, "gptq", lambda scheme, weights, _: layer.round_to_nearest(scheme, weights))
    quantise(source, "int4", tmp_path / "plain")
    fitted, plain = (kl(winnow_logits(source), winnow_logits(tmp_path / name)) for name in ("gptq", "plain"))
    assert fitted < 0.9 * plain


@pytest.mark.parametrize("name", ["qwen3", tiny.slow("granite")])
def test_a_pruned_checkpoint_is_mended_towards_the_original(checkpoint, name, tmp_path):
    source = checkpoint(name)
    pruned = prune(source, tmp_path / "pruned")
    quantise(pruned, "int4", tmp_path / "alone")
    record = quantise(pruned, "int4", tmp_path / "mended", original=source)
    alone, mended = (kl(winnow_logits(source), winnow_logits(tmp_path / each)) for each in ("alone", "mended"))
    assert record["fitted_to_original"] and mended < 0.95 * alone
    assert 1 <= tiny.targets(Weights(source).map, "int4").predicted_bytes(6) / record["size_bytes"] < 1.02
    assert not {"winnow.json", "README.md"} & set(files(tmp_path / "mended"))


@pytest.mark.parametrize("against_original", [False, tiny.slow(True)])
def test_a_killed_job_goes_on_to_the_same_bytes(checkpoint, against_original, tmp_path, monkeypatch):
    source, fit_layer, fitted = checkpoint("qwen3"), calibrated.fit_layer, []
    options = {"original": source if against_original else None, "batch_tokens": 512}
    quantise(source, "int4", tmp_path / "whole", **options)

    def killed_once(step, *arguments):
        fitted.append(step.index)
        if fitted == [0, 1, 2]:
            raise KeyboardInterrupt
        return fit_layer(step, *arguments)

    def attempt():
        quantise(source, "int4", tmp_path / "draft", Saves(tmp_path / "saves", seconds=0), **options)

    monkeypatch.setattr(calibrated, "fit_layer", killed_once)
    with pytest.raises(KeyboardInterrupt):
        attempt()
    attempt()
    assert fitted == [0, 1, 2, 2] and files(tmp_path / "draft") == files(tmp_path / "whole")
    min((tmp_path / "draft").glob("*.safetensors")).unlink()
    attempt()
    assert fitted[4:] == [0, 1, 2] and files(tmp_path / "draft") == files(tmp_path / "whole")


@pytest.mark.slow
def test_activations_on_disk_give_the_same_bytes(checkpoint, tmp_path):
    source = checkpoint("glm")
    quantise(source, "int4", tmp_path / "ample", original=source)
    runner = tiny.runner(source, memory_bytes=tiny.too_little_memory(source))
    write_quantised(runner, "int4", SOURCES, tmp_path / "tight", Saves(), original=tiny.runner(source))
    assert runner.offload.files_written and files(tmp_path / "tight") == files(tmp_path / "ample")


@pytest.mark.parametrize("format", ["int4", tiny.slow("fp8")])
def test_a_quantised_original_with_multi_token_prediction(checkpoint, format, tmp_path):
    source = tiny.copy(checkpoint("glm"), tmp_path / "source")
    last = {
        name.replace("layers.2.", "layers.3."): t for name, t in tiny.stored_tensors(source).items() if "rs.2." in name
    }
    tiny.add_shard(source, "mtp.safetensors", last)
    tiny.edit_json(source / "config.json", remove=["num_mtp_layers"], num_nextn_predict_layers=1)
    record = check(quantisers.block_fp8(source), format, tmp_path / "out", in_stock=False)  # stock lacks the layer
    before, after = (Weights(folder) for folder in (source, tmp_path / "out"))
    assert "FP8" in before.layout.quantisation and after.layout.mtp_layers == [3]
    assert 0 < (after.experts(3)["down"] - before.experts(3)["down"]).norm() < 0.1 * before.experts(3)["down"].norm()
    attention = "model.layers.3.self_attn.o_proj"
    assert torch.equal(after.stored(f"{attention}.weight"), before.read(f"{attention}.weight"))
    assert attention in after.config["quantization_config"]["ignore"]
    dropped = quantise(prune(source, tmp_path / "dropped", range(8), mtp="drop"), format, tmp_path / "less")
    assert dropped["size_bytes"] < record["size_bytes"]
    assert 1 <= tiny.targets(before.map, format).predicted_bytes(8, keeps_mtp=False) / dropped["size_bytes"] < 1.02


@pytest.mark.parametrize(
    ("model_type", "changes", "format", "reason"),
    [
        ("mixtral", {"hidden_size": 8}, "int4", "are 8 and 16 wide, and groups of 16 must divide both"),
        ("mixtral", {"hidden_size": 8}, "int3", "Choose from source, fp8, int4, mixed, nvfp4"),
        ("gpt_oss", {}, "fp8", "transposed or interleaved"),
        tiny.slow("granitemoehybrid", {}, "fp8", "would load nowhere: transformers takes its experts only fused"),
        ("dots1", {}, "nvfp4", "transformers ignores the global scales of its experts, and vLLM lacks"),
    ],
)
def test_a_model_that_cannot_take_the_format_is_refused_from_its_headers(model_type, changes, format, reason):
    with pytest.raises(WinnowError, match=f"format={format}.*{reason}"):
        tiny.targets(tiny.weights(tiny.shared(model_type, **changes)).map, format)


def test_too_little_data_and_damaged_weights_are_refused(checkpoint, tmp_path):
    runner = tiny.runner(checkpoint("granite"))
    with pytest.raises(WinnowError, match="no calibration sequence to round with"):
        write_quantised(runner, "int4", SOURCES, tmp_path / "none", Saves(), most_tokens=10)
    one = write_quantised(runner, "int4", [Weighted.evenly(CALIBRATION[:1])], tmp_path / "one", Saves())
    assert not one["fitted_to_original"]  # no sequence is left to size the step on
    source = tiny.copy(checkpoint("granite"), tmp_path / "source")
    tiny.rewrite(source, lambda name, tensor: {name: tensor * torch.nan if "output_linear" in name else tensor})
    with pytest.raises(WinnowError, match=r"output_linear\.weight in .* holds NaN"):
        write_quantised(tiny.runner(source), "fp8", [], tmp_path / "fp8", Saves())


@pytest.mark.slow
@pytest.mark.parametrize("against_original", [False, True])
def test_the_estimates_cover_what_is_used(against_original, tmp_path):
    source = tiny.save("qwen3", tmp_path / "source", hidden_size=256, moe_intermediate_size=128, num_hidden_layers=2)
    runner, original = (tiny.runner(source, batch_tokens=192) for _ in range(2))
    layout, sizes = runner.weights.layout, {"tokens": CALIBRATION.input_ids.numel(), "seq_len": 48}
    with PeakMemory() as memory:
        options = {"original": original if against_original else None}
        record = write_quantised(runner, "int4", SOURCES, tmp_path / "int4", Saves(), **options)
    machine = replace(runner.compute.machine, batch_tokens=192)
    needs = quantise_needs(
        layout, machine, bits=4.5, reads_data=True, kept=8, against_original=against_original, **sizes
    )
    assert needs == runner.budget.needs and record["size_bytes"] <= needs.output_bytes
    assert 0.3 < memory.peak / (needs.device_bytes + needs.host_bytes) <= 1
    assert runner.offload.peak_total_bytes <= runner.budget.activation_bytes and not runner.is_resident


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "error"), [("kimi_linear", RuntimeError), ("qwen3_vl_moe", AssertionError)])
def test_transformers_is_left_out_only_where_it_fails(model_type, error, tmp_path):
    assert check(tiny.shared(model_type, moe_intermediate_size=32), "int4", tmp_path)["runtimes"] == ["vllm"]
    with pytest.raises(error, match=r"conversion of the weights|missing_keys': \{'model"):
        stock_logits(tmp_path)
