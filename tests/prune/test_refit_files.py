"""Test that a refit's tensors reach the checkpoint, and are on the disk once where that is possible."""

import errno
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from winnow.errors import WinnowError
from winnow.model.checkpoint.weights import Weights
from winnow.model.tensors.files import as_bytes
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.plan import LayerPlan, Plan
from winnow.prune.checkpoint.refit_files import refit_file, write_refit_layer
from winnow.prune.checkpoint.write import open_unwritten, write_checkpoint
from winnow.store.files import read_tensor_record

import planning
import quantisers
import tiny

KEEP = [0, 2, 3, 4, 6, 7]
MERGED = [[0.7, 0.3], [1], [1], [0.5, 0.5], [1], [1]]


def pruning(source, keep=KEEP):
    weights = Weights(source)
    layers = dict.fromkeys(weights.layout.moe_layers, LayerPlan(keep=keep))
    return PlannedExperts(weights, Plan(experts=len(keep), layers=layers))


def refitted(planned, folder, layers, seed=0):
    """Store random down projections for `layers` and none for the others. Return the new plan and those tensors."""
    generator, downs = torch.Generator().manual_seed(seed), {}
    for layer in planned.plan.layers:
        if layer in layers:
            drawn = torch.randn(planned.layer(layer)["down"].shape, generator=generator)
            downs[layer] = planned.source.rounded(layer, "down", drawn)
        write_refit_layer(planned, folder, layer, {"down": downs[layer]} if layer in layers else {})
    return replace(planned, refit_folder=folder), downs


def assert_holds(folder, plain, downs, transposed=False):
    """Assert that stock transformers loads `folder` as `plain` with these down projections."""
    expected = quantisers.load(plain)
    for layer, down in downs.items():
        (experts,) = (
            m for name, m in expected.get_decoder().layers[layer].named_modules() if name.endswith(".experts")
        )
        experts.down_proj.copy_(down.mT if transposed else down)
    assert_close(quantisers.load(folder).state_dict(), expected.state_dict(), rtol=1e-6, atol=0)


def stored_bytes(folder):
    tensors = tiny.stored_tensors(folder)
    return {name: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes()) for name, t in tensors.items()}


def linked(folder):
    return sorted(path.name for path in folder.iterdir() if path.stat().st_nlink > 1)


@pytest.fixture(scope="module")
def mixtral(checkpoint, tmp_path_factory):
    """Return the plan for a sharded model, and its checkpoint without a refit."""
    planned = pruning(checkpoint("mixtral"))
    assert len({header.shard for header in planned.source.headers.values()}) > 1
    return planned, planning.write(planned, tmp_path_factory.mktemp("mixtral") / "plain")


@pytest.mark.parametrize(
    ("model_type", "is_fp8"),
    [("qwen3_moe", False), ("granitemoe", False), ("gpt_oss", False), ("qwen3_moe", True), ("qwen3_vl_moe", True)],
)
def test_a_sharded_checkpoint_links_to_the_refit_and_loads_with_its_tensors(model_type, is_fp8, tmp_path):
    source = tiny.synthetic(model_type, tmp_path / "source", shard_bytes=4e4, num_hidden_layers=3)
    planned = pruning(quantisers.block_fp8(source) if is_fp8 else source)
    plain = planning.write(planned, tmp_path / "plain")
    with_refit, downs = refitted(planned, tmp_path / "refit", [0, 2])
    folder = planning.write(with_refit, tmp_path / "linked")
    assert linked(folder) == linked(tmp_path / "refit") == [f"model-refit-0000{n}.safetensors" for n in (0, 2)]

    # All other tensors keep their bytes, and the refit's have the names, types and shapes of those that they replace.
    found, before, replaced = (stored_bytes(each) for each in (folder, plain, tmp_path / "refit"))
    assert found == before | replaced and all(before[name][:2] == replaced[name][:2] for name in replaced)

    shutil.rmtree(tmp_path / "refit")
    assert_holds(folder, plain, downs, transposed=model_type == "gpt_oss")


@pytest.mark.parametrize(
    ("model_type", "is_fp8"), [("qwen3_moe", False), ("granitemoe", False), ("gpt_oss", False), ("qwen3_vl_moe", True)]
)
def test_unwritten_weights_are_those_of_the_written_checkpoint(model_type, is_fp8, tmp_path):
    source = tiny.synthetic(model_type, tmp_path / "source", shard_bytes=4e4, num_hidden_layers=3)
    planned = pruning(quantisers.block_fp8(source) if is_fp8 else source)
    planned.plan.layers[1] = LayerPlan(keep=KEEP, groups=[[0, 1], [2], [3], [4, 5], [6], [7]], weights=MERGED)
    planned, _ = refitted(planned, tmp_path / "refit", [0, 2])
    written, folder = Weights(planning.write(planned, tmp_path / "written")), tmp_path / "unwritten"
    unwritten = open_unwritten(planned, folder, {"settings": {}})
    assert (unwritten.headers, unwritten.layout) == (written.headers, written.layout)
    others = {path.name: path.read_bytes() for path in written.folder.iterdir() if ".safetensors" not in path.name}
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == others
    for _ in range(2):  # rounding writes to what it has read
        for name in written.headers:
            assert as_bytes(unwritten.stored(name)) == as_bytes(written.stored(name)), name
        for layer in range(3):
            assert_close(found := unwritten.experts(layer), written.experts(layer), rtol=0, atol=0)
            for tensor in found.values():
                tensor.zero_()


def test_the_refit_adds_only_headers_to_the_disk_and_needs_no_free_space(mixtral, tmp_path, monkeypatch):
    def tensor_bytes(root):
        files = {path.stat().st_ino: path.read_bytes() for path in root.rglob("*.safetensors")}
        return sum(len(content) - 8 - int.from_bytes(content[:8], "little") for content in files.values())

    planned, plain = mixtral
    with_refit, downs = refitted(planned, tmp_path / "refit", [0, 1, 2])
    companions = sum(path.stat().st_size for path in planned.source.folder.iterdir() if path.suffix != ".safetensors")
    free = tensor_bytes(plain) - sum(down.nbytes for down in downs.values()) + companions
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    folder = planning.write(with_refit, tmp_path / "linked")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert tensor_bytes(tmp_path) == tensor_bytes(plain) == index["metadata"]["total_size"]


def test_a_disk_without_hard_links_gets_the_same_files_as_copies(mixtral, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    with_refit, _ = refitted(mixtral[0], tmp_path / "refit", [0, 1])
    with monkeypatch.context() as patch:
        patch.setattr(Path, "hardlink_to", refuse)
        copied = planning.write(with_refit, tmp_path / "copied")
    assert linked(copied) == []
    folder = planning.write(with_refit, tmp_path / "linked")
    assert {p.name: p.read_bytes() for p in copied.iterdir()} == {p.name: p.read_bytes() for p in folder.iterdir()}


def test_a_checkpoint_in_one_file_stays_in_one_file(checkpoint, tmp_path):
    planned = pruning(checkpoint("granite"))
    with_refit, downs = refitted(planned, tmp_path / "refit", [0, 2])
    folder = planning.write(with_refit, tmp_path / "written")
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]
    assert_holds(folder, planning.write(planned, tmp_path / "plain"), downs)


def test_a_refitted_checkpoint_can_be_pruned_and_refitted_again(mixtral, tmp_path):
    first = planning.write(refitted(mixtral[0], tmp_path / "first refit", [0, 1])[0], tmp_path / "first")
    before, planned = stored_bytes(first), pruning(first, [0, 1, 3, 5])
    with_refit, downs = refitted(planned, tmp_path / "second refit", [1, 2], seed=1)
    second = planning.write(with_refit, tmp_path / "second")
    assert_holds(second, planning.write(planned, tmp_path / "plain"), downs)
    assert stored_bytes(first) == before


def test_a_draft_from_an_attempt_with_another_refit_leaves_no_stale_tensor(mixtral, tmp_path):
    planned, plain = mixtral
    draft = planning.write(refitted(planned, tmp_path / "earlier", [0, 1])[0], tmp_path / "draft")
    earlier = stored_bytes(tmp_path / "earlier")
    with_refit, downs = refitted(planned, tmp_path / "refit", [1, 2], seed=1)
    write_checkpoint(with_refit, tmp_path / "written", {"settings": {}}, draft)
    assert_holds(tmp_path / "written", plain, downs)
    assert stored_bytes(tmp_path / "earlier") == earlier


def test_a_layers_record_comes_back_and_a_damaged_file_is_named(mixtral, tmp_path):
    write_refit_layer(mixtral[0], tmp_path, 1, {}, ridge=None, error_share=1.0)
    (path,) = tmp_path.iterdir()
    assert path == refit_file(tmp_path, 1) and read_tensor_record(path) == {"ridge": None, "error_share": 1.0}
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(WinnowError, match=f"{path.name} is damaged"):
        read_tensor_record(path)
