"""A runtime is offered only for checkpoints that it reads rightly, and a budget holds in it."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import pack_to_int32
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from test_compressed_tensors import HELDOUT, kl, quantise, winnow_logits
from torch.testing import assert_close

from winnow.data.kinds import NO_CALL, Kind
from winnow.errors import WinnowError
from winnow.evaluate.inference.load import open_model
from winnow.model.checkpoint.weights import Weights
from winnow.model.codecs.fp4 import NVFP4
from winnow.model.codecs.grid import Rounded
from winnow.model.codecs.integers import INT4
from winnow.report.advice import advice, recommended
from winnow.report.fidelity import Divergence
from winnow.report.model_results import ModelResult
from winnow.report.statistics import Score

import published_formats
import tiny
from project import Project

WIDE = {"hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 1, "mlp_only_layers": []}


def test_a_batch_is_packed_as_compressed_tensors_reads_it():
    weights, ones = 4 * torch.randn(3, 5, 64, generator=torch.Generator().manual_seed(0)), torch.ones(3)
    integers, floats = INT4(torch.float32, 32), NVFP4(torch.float32, 16)
    codes = integers.codes(weights.clone())
    assert torch.equal(
        integers.encode(Rounded(codes, codes), ones)["weight_packed"], pack_to_int32(codes.to(torch.int8), 4)
    )
    codes = floats.codes(weights.clone())
    packed = floats.encode(Rounded(codes, codes), ones)["weight_packed"].flatten(0, 1)
    assert len(codes.unique()) == 15
    assert torch.equal(unpack_fp4_from_uint8(packed, 15, 64, torch.float32), codes.flatten(0, 1))


@pytest.mark.parametrize("dtype", ["bfloat16", tiny.slow("float16")])
def test_nvfp4_is_as_exact_for_small_experts_as_for_large_ones(dtype, tmp_path):
    def resized(name, tensor):
        expert = re.search(r"experts\.(\d)\.", name)
        return {name: tensor * 4.0 ** -int(expert[1]) if expert and int(expert[1]) < 6 else tensor}

    source = tiny.rewrite(tiny.save("qwen3", tmp_path / "source", dtype, **WIDE), resized)
    folder = tmp_path / "nvfp4"
    assert quantise(source, "nvfp4", folder)["runtimes"] == ["vllm"]
    stored, read = tiny.stored_tensors(folder), Weights(folder)
    for name, original in tiny.stored_tensors(source).items():
        if ".experts." in name:
            scales = stored[f"{name}_scale"].float()
            values = unpack_fp4_from_uint8(stored[f"{name}_packed"], 64, 64, torch.float32)
            values *= scales.repeat_interleave(16, 1) / stored[f"{name}_global_scale"]
            assert scales.min() >= 2**-6  # Marlin takes less for zero
            assert (values - original).norm() < 0.14 * original.float().norm()
            assert torch.equal(read.read(name, torch.device("cpu"), torch.float32), values)


@pytest.mark.parametrize(
    ("model_type", "sign"),
    [
        ("kimi_linear", "b_proj"),
        tiny.slow("glm5_next", "b_proj"),
        tiny.slow("bailing_hybrid", "b_proj"),
        tiny.slow("minimax_m3_vl", "index_q_proj"),
        tiny.slow("qwen4_exp_text", "indexer.index_qk_proj"),
    ],
)
def test_what_vllm_fuses_with_an_unquantised_matrix_is_unquantised(model_type, sign):
    changes = {"layer_types": ["indexed_attention"] * 4} if model_type == "minimax_m3_vl" else {}
    targets = tiny.targets(tiny.weights(tiny.shared(model_type, **changes)).map, "fp8")
    blocks = [name.removesuffix(f".{sign}.weight") for name in targets.plain if name.endswith(f".{sign}.weight")]
    assert blocks and {f"{block}.{letter}_proj" for block in blocks for letter in "qkv"} <= set(targets.ignored)
    dense = [matrix.source for matrices in targets.matrices.values() for matrix in matrices if not matrix.is_routed]
    assert dense and any(re.search("attn|attention", name) for name in dense) == (model_type != "glm5_next")


@pytest.mark.parametrize(
    ("model_type", "in_vllm"),
    [
        ("glm4v_moe", "visual.blocks.0.attn.qkv_proj"),
        tiny.slow("minimax_m3_vl", "vision_tower.vision_model.encoder.layers.0.fc1"),
    ],
)
def test_a_tower_is_ignored_under_vllms_names_too(model_type, in_vllm):
    targets = tiny.targets(tiny.weights(tiny.shared(model_type)).map, "fp8")
    (pattern,) = (entry.removeprefix("re:") for entry in targets.ignored if entry.startswith("re:"))
    quantised = [matrix.modules[0] for matrices in targets.matrices.values() for matrix in matrices]
    assert re.match(pattern, in_vllm) and not any(re.match(pattern, name) for name in quantised)


@pytest.mark.parametrize("model_type", ["granitemoeshared", tiny.slow("gemma4_text")])
def test_experts_that_transformers_would_draw_at_random_are_offered_to_vllm_alone(model_type, tmp_path):
    project = Project(tmp_path, source := tiny.shared(model_type))
    project.make("quantise", format="fp8", ratio=0)
    (folder,) = project.results.glob("checkpoints/*")
    card, record = ((folder / name).read_text() for name in ("README.md", "winnow.json"))
    assert "transformers" not in card and "library_name: vllm" in card and "vllm serve ." in card
    assert json.loads(record)["quantisation"]["runtimes"] == ["vllm"]
    scored = open_model(folder, False).load(tiny.compute())(input_ids=HELDOUT.input_ids).logits.flatten(0, 1)
    assert_close(scored, winnow_logits(folder), rtol=1e-3, atol=1e-3)
    original = tiny.load(source)(input_ids=HELDOUT.input_ids).logits.flatten(0, 1)
    assert kl(original, scored) < 0.1 * kl(original, original.roll(1, 0))


def test_vllm_is_not_offered_for_an_architecture_that_it_lacks(tmp_path):
    project = Project(tmp_path, tiny.shared("dots1"))
    project.make(format="source,fp8", fidelity=False)
    cards = [path.read_text() for path in project.results.glob("checkpoints/*/README.md")]
    assert len(cards) == 2 and all("transformers serve" in card and "vllm" not in card for card in cards)
    with pytest.raises(WinnowError, match=r"vLLM lacks this model's architecture \(dots1\). Set runtime=transformers"):
        project.pipeline(fit_gb=1e-4)
    with pytest.raises(WinnowError, match="runtime=vllm can't load this model in format=fp8"):
        project.pipeline(format="fp8", runtime="vllm")


@pytest.mark.parametrize(
    ("config", "is_packed"), [({}, False), tiny.slow({"format": "int4"}, False), tiny.slow({}, True)]
)
def test_a_budget_holds_once_transformers_has_loaded_the_model(config, is_packed, tmp_path):
    model = tiny.save("qwen3", tmp_path / "model", "bfloat16", **WIDE)
    budget = 0.8 * transformers.AutoModelForCausalLM.from_pretrained(model).get_memory_footprint()
    if is_packed:  # its files fit
        published_formats.compressed_tensors(model, weights=published_formats.INT4)
    project = Project(tmp_path, model)
    project.make(fit_gb=budget / 1e9, runtime="transformers", **config)
    _, row = project.summary()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(project.results / row["checkpoint"])
    loaded(HELDOUT.input_ids)  # which decodes the rest
    weights = [tensor for name, tensor in loaded.named_parameters() if not name.endswith(("_scale", "_shape"))]
    assert 0.8 * budget < sum(tensor.nbytes for tensor in weights) <= budget


def candidates(**models):
    """Return a budget's files and results without a baseline. Each model has a KL, and its passes in 100 tasks."""
    results = [ModelResult(SimpleNamespace(label="original", variant=None), size_gb=4)]
    for name, (divergence, *passes) in models.items():
        fidelity = SimpleNamespace(kl=np.array([divergence]), agrees=np.array([1 - divergence]), answer_kl=None)
        fidelity.tool_calls, fidelity.minus = None, lambda _: None
        scores = {
            f"score{number}": "failed" if count is None else Score.of_tasks([1] * count + [0] * (100 - count))
            for number, count in enumerate(passes)
        }
        subject = SimpleNamespace(label=name, variant=SimpleNamespace(steps=()))
        results.append(ModelResult(subject, size_gb=1, fidelity=fidelity, scores=scores))
    settings = tiny.settings(baseline=False, tolerance=0.05).model_copy(update={"fit_gb": 2})
    return SimpleNamespace(settings=settings, variants=[1], benchmarks={"smoke": ""}), results


@pytest.mark.parametrize(
    ("near", "far", "best"),
    [
        ((0.1, 0), (0.2, 100), "far"),
        ((0.1, 0), (0.7, 100), "far"),
        ((0.1, None), (0.2, 40), "far"),
        ((0.1, 60, 10), (0.2, 50, 60), "far"),
        ((0.1, 57), (0.2, 60), "near"),
        ((0.1,), (0.2,), "near"),
    ],
)
def test_without_a_baseline_scores_come_before_kl(near, far, best):
    run = candidates(near=near, far=far)
    assert recommended(*run).subject.label == best
    assert ("by KL alone" in advice(*run)[0]) == (len(near) == 1)


def divergence_near(mean, seed):
    """Return that of 20 rows of one token, which vary by a fifth."""
    kl, zeros = mean * (1 + 0.2 * np.random.default_rng(seed).permutation([-1, 1] * 10)), np.zeros(20, int)
    return Divergence(kl, *[zeros == 0] * 3, zeros + Kind.ANSWER_TEXT, np.arange(20), zeros + NO_CALL, zeros)


@pytest.mark.parametrize(
    ("coder_kl", "best", "words"),
    [
        (0.099, "all-rounder", "within noise, and then the lowest on other kinds of text.* is 0.1, and 0.15 on other"),
        (0.05, "coder", "lost far more on other kinds of text.* of 0.9 against 0.05. For such text take all-rounder"),
    ],
)
def test_general_text_decides_between_level_models_and_a_narrow_winner_is_called_narrow(coder_kl, best, words):
    files, results = candidates(**{"coder": (0,), "all-rounder": (0,)})
    for result, own, other, seed in zip(results[1:], (coder_kl, 0.1), (0.9, 0.15), (0, 1), strict=True):
        result.fidelity, result.off_calibration = divergence_near(own, seed), divergence_near(other, seed)
        result.subject.method = "none"
    results[0].subject.method = "baseline"
    assert recommended(files, results).subject.label == best
    assert re.search(f"{words}.*For scale, llama.cpp's own Q4_K_M", advice(files, results)[0])
    for result, passes in zip(results[1:], (90, 0), strict=True):
        result.scores = {"smoke": Score.of_tasks([1] * passes + [0] * (100 - passes))}
    assert not re.search("all-rounder|within noise", advice(files, results)[0])


@pytest.mark.parametrize(("other_kl", "end"), [(1.05, ", and 1.5 times on other kinds of text."), (None, ".")])
def test_a_lead_over_a_rival_is_given_with_the_standing_on_other_text(other_kl, end):
    files, (original, ours, rival) = candidates(ours=(0,), rival=(0,))
    original.subject.method, ours.subject.method = "baseline", "none"
    rival.subject.method, rival.subject.variant = "compare", None
    ours.fidelity, rival.fidelity = divergence_near(0.1, 0), divergence_near(0.4, 1)
    if other_kl:
        ours.off_calibration, rival.off_calibration = divergence_near(other_kl, 0), divergence_near(0.7, 1)
    headline = advice(files, [original, ours, rival])[0]
    assert headline.endswith(f"It has 0.25 times the answer KL of rival, which takes {rival.size_gb:.3g} GB{end}")
