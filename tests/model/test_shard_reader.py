"""A mapped tensor is the one that safetensors reads."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from winnow.errors import WinnowError
from winnow.model.tensors.files import map_tensor


def test_tensors_of_any_shape_are_read_and_never_written_back(tmp_path):
    shard = tmp_path / "model.safetensors"
    tensors = {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3), "flags": torch.tensor([True, False, True])}
    tensors["matrix"] = torch.arange(6).view(2, 3).bfloat16()
    save_file(tensors, shard)
    map_tensor(shard, "matrix").zero_()
    assert_close({name: map_tensor(shard, name) for name in tensors}, tensors)


def test_a_tensor_that_is_not_aligned_is_read(tmp_path):
    entries = {"byte": ("U8", [1], [0, 1]), "words": ("I32", [2], [1, 9])}
    header = {name: dict(zip(("dtype", "shape", "data_offsets"), e, strict=True)) for name, e in entries.items()}
    encoded, shard = json.dumps(header).encode().ljust(256), tmp_path / "model.safetensors"
    shard.write_bytes(len(encoded).to_bytes(8, "little") + encoded + bytes(range(9)))
    assert_close(map_tensor(shard, "words"), load_file(shard)["words"])


def test_a_shard_that_changes_is_read_anew(tmp_path):
    shard = tmp_path / "model.safetensors"
    for tensors in ({"b": torch.ones(2)}, {"a": torch.zeros(5), "b": torch.full((3,), 2.0)}):
        save_file(tensors, shard)
        assert_close(map_tensor(shard, "b"), tensors["b"])
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(WinnowError, match="missing or damaged"):
        map_tensor(shard, "b")
