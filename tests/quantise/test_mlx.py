"""MLX checkpoints: mlx-lm loads them and computes what Winnow measures, and they fill their budget."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from winnow.errors import WinnowError
from winnow.evaluate.fidelity import final_states
from winnow.evaluate.inference.load import load_model
from winnow.model.architecture.config import sections
from winnow.model.checkpoint.weights import Weights
from winnow.model.codecs.mlx import BITS, GROUP_SIZES, Affine
from winnow.model.synth.configs import tiny_config
from winnow.prune.methods.calibration import Weighted
from winnow.quantise.containers.mlx.families import FAMILIES
from winnow.quantise.containers.mlx.targets import ERRORS
from winnow.quantise.containers.write import write_quantised
from winnow.quantise.gptq import gptq, round_to_nearest
from winnow.quantise.sensitivity import measure_sensitivities
from winnow.store.saves import Saves

import tiny
from paths import ROOT
from project import Project

PACKAGES = os.environ.get("WINNOW_MLX_PACKAGES")
needs_mlx = pytest.mark.skipif(not PACKAGES, reason="set WINNOW_MLX_PACKAGES to a folder with mlx-lm, as .ci/run does")

CALIBRATION, HELDOUT = Weighted.evenly(tiny.tokens([32] * 16)), tiny.tokens([24] * 4, seed=1)
NORMAL = torch.randn(1, 64, 1024, generator=torch.Generator().manual_seed(1))


def source_of(family, **changes):
    text = sections(tiny_config(family, {}))[-1]
    sizes = {"hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 96, "sliding_window": None}
    sizes |= {"shared_expert_intermediate_size": 64}
    sizes |= dict.fromkeys(
        ("q_lora_rank", "kv_lora_rank", "v_head_dim") if "kv_lora_rank" in text else ["head_dim"], 32
    )
    return tiny.shared(family, **{key: size for key, size in sizes.items() if key in text} | changes)


def write(source, folder, share):
    """Write the checkpoint at that share of the way from its least size to its most. Return the budget too."""
    runner = tiny.runner(source, batch_tokens=512)
    least, most = tiny.targets(runner.weights.map, "mlx").size_range(runner.weights.layout.experts)
    budget, measured = int(least + share * (most - least)), measure_sensitivities(runner, CALIBRATION, 0, "test")
    return budget, write_quantised(runner, "mlx", [CALIBRATION], folder, Saves(), budget=budget, sensitivities=measured)


def winnow_logits(folder):
    runner = tiny.runner(folder, batch_tokens=1024)
    return runner.logits(final_states(runner, {"": HELDOUT}, "test")[""])


def with_mlx(*words):
    subprocess.run([sys.executable, *words], env=os.environ | {"PYTHONPATH": PACKAGES}, check=True)


def mlx_logits(scratch, *folders):
    np.save(scratch / "ids.npy", HELDOUT.input_ids.numpy())
    outputs = [scratch / f"{number}.npy" for number in range(len(folders))]
    pairs = [path for pair in zip(folders, outputs, strict=True) for path in pair]
    with_mlx(ROOT / "tests/support/mlx_logits.py", scratch / "ids.npy", *pairs)
    return [torch.from_numpy(np.load(path)).flatten(0, 1) for path in outputs]


def kl(original, other):
    return float((original.softmax(-1) * (original.log_softmax(-1) - other.log_softmax(-1))).sum(-1).mean())


@pytest.mark.parametrize("bits", BITS)
def test_each_width_has_its_listed_error_and_decodes_to_what_was_chosen(bits):
    for group_size, error in zip(GROUP_SIZES, ERRORS[bits], strict=True):
        codec = Affine(torch.bfloat16, group_size, bits)
        rounded = round_to_nearest(codec, NORMAL)
        assert float((rounded.values() - NORMAL).square().mean()) == pytest.approx(error, rel=0.05)
        stored = {leaf: stack[0] for leaf, stack in codec.encode(rounded, torch.ones(1)).items()}
        assert {leaf: (tensor.dtype, tensor.shape) for leaf, tensor in stored.items()} == codec.stored(64, 1024)
        assert torch.equal(codec.decode(*stored.values()), rounded.values()[0])
        row = int.from_bytes(stored["weight"][5].view(torch.uint8).numpy().tobytes(), "little")
        assert [row >> bits * column & 2**bits - 1 for column in range(1024)] == rounded.codes[0, 5].tolist()


def test_groups_of_one_value_or_one_sign_are_kept_and_feedback_lowers_the_outputs_error():
    codec, weights = Affine(torch.float16, 64, 4), NORMAL[:, :, :128].clone()
    weights[0, 0], weights[0, 1], weights[0, 2] = 0, -3, 100 + weights[0, 2]
    plain = round_to_nearest(codec, weights).values()
    assert torch.equal(plain[0, :2], weights[0, :2]) and (plain - weights).abs().max() < 0.5
    inputs = NORMAL[0].T @ NORMAL[0, :, :128] + NORMAL.view(-1, 128).repeat(2, 1)
    fitted = gptq(codec, weights, (inputs.T @ inputs)[None]).values()
    assert ((fitted - weights) @ inputs.T).norm() < 0.8 * ((plain - weights) @ inputs.T).norm()


def test_a_larger_budget_is_filled_and_loses_less(tmp_path):
    source, losses = source_of("granitemoe", num_hidden_layers=2), []  # with more, even 8 bits' noise blows up
    for share in (0, 0.3, 1):
        budget, record = write(source, folder := tmp_path / str(share), share)
        assert 0.99 * budget < record["size_bytes"] <= budget
        losses.append(kl(winnow_logits(source), winnow_logits(folder)))
    assert losses[0] > 4 * losses[1] > 16 * losses[2] > 0
    assert set(record["types"].values()) == {"8 bits by 32"}


@needs_mlx
@pytest.mark.slow
def test_mlx_lm_computes_what_winnow_measures_in_every_family(tmp_path):
    for family in FAMILIES:
        _, record = write(source_of(family), tmp_path / family, 0.4)
        assert len(set(record["types"].values())) > 2 and record["lacks_towers"] == (family == "qwen3_5_moe")
        whole = load_model(Weights(tmp_path / family), tiny.compute())(HELDOUT.input_ids).logits.flatten(0, 1)
        assert_close(whole, winnow_logits(tmp_path / family), rtol=2e-3, atol=2e-3)
    for family, found in zip(FAMILIES, mlx_logits(tmp_path, *(tmp_path / name for name in FAMILIES)), strict=True):
        assert_close(found, winnow_logits(tmp_path / family), rtol=2e-3, atol=2e-3, msg=lambda m, f=family: f"{f}: {m}")


@needs_mlx
@pytest.mark.slow
def test_the_workflow_beats_mlx_lms_own_checkpoint_in_its_bytes(tmp_path):
    source = tiny.save("qwen3", tmp_path / "source", hidden_size=128, moe_intermediate_size=64)
    config = json.loads((source / "config.json").read_text())
    tiny.edit_json(
        source / "config.json", num_experts=8, head_dim=32, rope_theta=config["rope_parameters"]["rope_theta"]
    )
    with_mlx("-m", "mlx_lm", "convert", "--hf-path", source, "--mlx-path", stock := tmp_path / "stock", "-q")
    assert_close(mlx_logits(tmp_path, stock)[0], winnow_logits(stock), rtol=2e-3, atol=2e-3)

    project, budget = Project(tmp_path, source), (stock / "model.safetensors").stat().st_size
    project.config |= {"runtime": "mlx", "fit_gb": budget / 1e9, "dataset": "a.jsonl:16"}
    project.make(ratio="0,0.25", compare=stock, benchmarks="smoke", limit=1, max_new_tokens=4)
    rows = {row["method"]: row for row in project.summary()}
    assert float(rows["none"]["kl"]) < float(rows["compare"]["kl"])
    for row in (rows["none"], rows["reap"]):
        assert 0.99 * budget < 1e9 * float(row["size_gb"]) <= 1.001 * budget and row["smoke"]
    card = (project.results / rows["reap"]["checkpoint"] / "README.md").read_text()
    assert "library_name: mlx" in card and "mlx_lm.server --model ." in card and "vLLM" not in card
    pruned = project.results / rows["reap"]["checkpoint"]
    assert_close(mlx_logits(tmp_path, pruned)[0], winnow_logits(pruned), rtol=2e-3, atol=2e-3)
    with pytest.raises(WinnowError, match="is quantised for MLX"):
        project.pipeline(model=stock)
    served = project.pipeline(compare=stock, benchmarks="smoke", server_command="vllm serve {checkpoint} --port {port}")
    assert [job.subject.method for job in served.answers if job.command] == ["baseline"]
    tiny.edit_json(stock / "config.json", model_type="deepseek_v3")
    with pytest.raises(WinnowError, match="can't read an MLX checkpoint of deepseek_v3"):
        project.pipeline(compare=stock)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("dots1", {}, "none of those that Winnow writes for MLX"),
        ("mixtral", {"sliding_window": 8}, "a sliding window, which mlx-lm would ignore"),
        ("qwen3_moe", {"hidden_size": 48}, "rows of 48 weights"),
    ],
)
def test_a_model_that_mlx_lm_would_not_take_is_refused_from_its_headers(family, changes, reason):
    with pytest.raises(WinnowError, match=f"format=mlx.*{reason}"):
        tiny.targets(tiny.weights(tiny.shared(family, **changes)).map, "mlx")
