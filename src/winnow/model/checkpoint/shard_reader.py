"""Map one tensor of a shard into memory, and parse the shard's header only once.

`safe_open` parses it on every opening, and a quantised model's shard may list 20,000 tensors. A file that was kept open
would keep all that was read from it in memory.
"""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from winnow.errors import WinnowError
from winnow.model.tensors.names import DTYPES


def map_tensor(shard: Path, name: str) -> Tensor:
    """Return a tensor that takes memory only while it is in use. Changing it leaves the file alone."""
    data_start, entries = _current_header(shard)
    if (entry := entries.get(name)) is None:
        raise WinnowError(f"{shard} is missing or damaged (it has no {name}). Download or copy it again.")
    start, end = (data_start + offset for offset in entry["data_offsets"])
    dtype = getattr(torch, DTYPES[entry["dtype"]][0])
    storage = torch.UntypedStorage.from_file(str(shard), False, end)[start:end]
    data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return (data.clone() if start % dtype.itemsize else data).view(dtype).reshape(entry["shape"])


def names_in_file_order(shard: Path) -> list[str]:
    """Return the names of the tensors that `map_tensor` can read, by their place in the file."""
    entries = _current_header(shard)[1]
    names = (name for name, entry in entries.items() if name != "__metadata__" and entry["dtype"] in DTYPES)
    return sorted(names, key=lambda name: entries[name]["data_offsets"])


def _current_header(shard: Path) -> tuple[int, dict[str, Any]]:
    try:
        status = shard.stat()
        return _header(shard, status.st_ino, status.st_size, status.st_mtime_ns)
    except (OSError, SafetensorError) as error:
        raise WinnowError(f"{shard} is missing or damaged ({error}). Download or copy it again.") from error


@lru_cache(16)
def _header(shard: Path, *_version: int) -> tuple[int, dict[str, Any]]:
    """Return where the tensors' bytes start, and their entries, once the library has checked those."""
    with safe_open(shard, "numpy"), shard.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return 8 + length, json.loads(file.read(length))
