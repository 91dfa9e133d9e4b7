"""Read and write Winnow's safetensors files, which have a versioned JSON record in the header."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from winnow.model.tensors.shards import Pending, write_shard
from winnow.store.files import read_tensor_record, stamp, whole_file


def write_tensors(path: Path, tensors: Mapping[Any, Tensor | Pending], **record: Any) -> None:
    """Write the tensors and the record to a file that is whole or absent."""
    pending = {name: Pending.of(tensor) if isinstance(tensor, Tensor) else tensor for name, tensor in tensors.items()}
    with whole_file(path) as partial:
        write_shard(partial, pending, {"winnow": json.dumps(stamp(record))})


def read_tensors(path: Path, prefix: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors whose names start with `prefix`, named without it, and the file's record."""
    record = read_tensor_record(path)
    with safe_open(path, "pt") as file:
        names = [name for name in list(file.keys()) if name.startswith(prefix)]
        return {name.removeprefix(prefix): file.get_tensor(name) for name in names}, record
