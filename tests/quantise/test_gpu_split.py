"""Quantised checkpoints split over the GPUs that their size is served on, and the printed command does too."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from winnow.evaluate.servers.command import splitting_gpus
from winnow.model.architecture.split import Split, planned_gpus
from winnow.model.checkpoint.inspection import read_layout
from winnow.quantise.containers.base import Serving
from winnow.quantise.formats import COMPRESSED_TENSORS
from winnow.stages import quantise

import real_configs
import tiny
from project import Project

AIR = {"hidden_size": 4096, "intermediate_size": 10944, "moe_intermediate_size": 1408, "num_hidden_layers": 46}
AIR |= {"n_routed_experts": 128, "first_k_dense_replace": 1}


def starts(targets, gpus, expert_parallel):
    """Apply the checks of vLLM's `create_weights` to every matrix that it splits by columns."""
    return all(
        matrix.shape[1] % gpus == 0 and matrix.shape[1] // gpus % (matrix.codec.group_size or 1) == 0
        for matrices in targets.matrices.values()
        for matrix in matrices
        if matrix.modules[0].endswith(("down_proj", "w2", "o_proj", "out_proj"))
        and not (expert_parallel and matrix.is_routed)
    )


@pytest.mark.parametrize(
    ("name", "changes", "group_size", "plainly", "with_whole_experts"),
    [
        ("Qwen3-30B-A3B", {}, 64, [1, 2, 4], [8]),
        tiny.slow("Qwen3-235B-A22B", {}, 64, [1, 2, 4, 8], []),
        tiny.slow("GLM-4.7", AIR, 32, [1, 2, 4], [8]),
        tiny.slow("gemma-4-26B-A4B", {}, 32, [1, 2], [4, 8]),
        tiny.slow("Qwen3.6-35B-A3B", {}, 128, [1, 2, 4], []),
        tiny.slow("NVIDIA-Nemotron-3-Super-120B-A12B-FP8", {}, 32, [1, 2, 4], [8]),
    ],
)
def test_real_models_start_on_every_count_that_is_offered(name, changes, group_size, plainly, with_whole_experts):
    stored = real_configs.tensor_map(name, **changes)
    layout = read_layout(stored)
    for format in ("int4", "nvfp4", "fp8"):
        targets = tiny.targets(stored, format)
        record = {"quantisation": targets.record() | {"runtimes": ["vllm"]}}
        by_gpus = COMPRESSED_TENSORS.gpu_flags(record, layout)
        offered = {gpus: "--enable-expert-parallel" in flags for gpus, flags in by_gpus.items()}
        assert all(starts(targets, *item) for item in offered.items()) and {1, 2, 4} <= offered.keys()
        split = targets.format.split(layout.split, planned_gpus(layout.parameters))
        for available in range(1, 9):
            assert starts(targets, splitting_gpus(available, split, "vllm serve"), False)
        if format == "int4":
            assert targets.record()["scheme"]["group_size"] == group_size
            assert offered == dict.fromkeys(plainly, False) | dict.fromkeys(with_whole_experts, True)


def test_an_original_in_blocks_is_split_only_between_blocks():
    split = real_configs.layout("Qwen3-30B-A3B-FP8").split
    assert splitting_gpus(4, split, "vllm serve x") == 2  # a quarter of 768 is a block and a half
    assert splitting_gpus(4, split, "vllm serve x --enable-expert-parallel") == 4


def test_the_vocabulary_must_split_too():
    split = Split((96, 151552), 6, (4096, 1536), ())
    assert not split.allows(6) and replace(split, counts=(96, 192)).allows(6)


@pytest.mark.parametrize(
    ("gb", "gpu_gb", "flags"),
    [(17, 0, ""), (17, 16, "--tensor-parallel-size 2"), (400, 0, "--tensor-parallel-size 8 --enable-expert-parallel")],
)
def test_the_command_takes_the_fewest_gpus_that_hold_the_weights(gb, gpu_gb, flags):
    record = {"size_bytes": gb * 1e9, "quantisation": {"scheme": {"group_size": 64}, "gpus": 4, "runtimes": ["vllm"]}}
    layout = real_configs.layout("Qwen3-30B-A3B")
    command = COMPRESSED_TENSORS.serving_commands(Path("a b"), record, layout, Serving(gpu_bytes=gpu_gb * 1e9))["vllm"]
    assert shlex.split(command) == ["vllm", "serve", "a b", *flags.split(), "--max-model-len", "auto"]


def test_a_checkpoint_for_two_gpus_has_groups_that_split_and_its_card_says_so(tmp_path, monkeypatch):
    widths = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    project = Project(tmp_path, tiny.save("qwen3", tmp_path / "model", **widths, mlp_only_layers=[]))
    monkeypatch.setattr(quantise, "planned_gpus", lambda _: 2)
    project.make("quantise", format="int4", method="reap", fidelity=False)
    (folder,) = project.results.glob("checkpoints/*int4*")
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]["group_0"]
    assert scheme["weights"]["group_size"] == 64
    assert "| 2 | `--tensor-parallel-size 2` |" in (folder / "README.md").read_text()
