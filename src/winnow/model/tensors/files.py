"""Read and write safetensors a tensor or a piece at a time: checkpoints' shards, and Winnow's own files.

The library's writer needs a whole file's tensors in memory. Winnow's files have a versioned JSON record in the header.
"""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from winnow.errors import WinnowError
from winnow.model.tensors.names import DTYPES, INDEX, SINGLE_FILE
from winnow.progress import progress
from winnow.store.files import read_tensor_record, stamp, whole_file

log = logging.getLogger(__name__)

_NAMES = {getattr(torch, torch_name): name for name, (torch_name, _) in DTYPES.items()}


@dataclass(frozen=True)
class Pending:
    """A pending tensor is made only when its turn comes."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[Tensor]]  # its elements, in order

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """Return the pending form of a tensor that exists already."""
        return cls(tensor.dtype, tuple(tensor.shape), lambda: [tensor])

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def stored_dtype(self) -> str:
        """Its type, as safetensors spells it."""
        return _NAMES[self.dtype]


Shards = dict[str, dict[str, Pending]]  # by file name, then by tensor name


def shards_size(shards: Shards) -> int:
    return sum(tensor.size_bytes for tensors in shards.values() for tensor in tensors.values())


def split_by_size(tensors: Mapping[str, Pending], most_bytes: float) -> Iterator[dict[str, Pending]]:
    """Yield the tensors in order, in groups of at most `most_bytes`. A larger tensor is a group by itself."""
    group: dict[str, Pending] = {}
    size = 0
    for name, tensor in tensors.items():
        if group and size + tensor.size_bytes > most_bytes:
            yield group
            group, size = {}, 0
        group[name], size = tensor, size + tensor.size_bytes
    if group:
        yield group


def write_shards(folder: Path, shards: Shards, description: str) -> None:
    """Write a checkpoint's weights, with their index if there are several files."""
    total = shards_size(shards)
    with progress(description, total) as bar:
        for shard, tensors in sorted(shards.items()):
            if (folder / shard).exists():  # from an attempt that was killed
                bar.update(shards_size({shard: tensors}))
                continue
            with whole_file(folder / shard) as partial:
                write_shard(partial, tensors, {"format": "pt"}, bar.update)
            log.info("Wrote %s", shard)
    if list(shards) != [SINGLE_FILE]:
        weight_map = dict(sorted((name, shard) for shard, tensors in shards.items() for name in tensors))
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def write_shard(
    path: Path, tensors: Mapping[str, Pending], metadata: dict[str, str], advance: Callable[[int], object] | None = None
) -> None:
    """Write one file. Tensors are made in the order given, and placed widest type first, which keeps each aligned."""
    header: dict[str, object] = {"__metadata__": metadata}
    starts, end = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):
        starts[name], end = end, end + tensor.size_bytes
        header[name] = {"dtype": tensor.stored_dtype, "shape": tensor.shape, "data_offsets": (starts[name], end)}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        data_start = file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, tensor in tensors.items():
            file.seek(data_start + starts[name])
            if sum(write_bytes(file, piece) for piece in tensor.pieces()) != tensor.size_bytes:
                raise ValueError(f"{name} does not have the size that its header gives")
            if advance:
                advance(tensor.size_bytes)


def write_bytes(file: BinaryIO, tensor: Tensor) -> int:
    """Write the tensor's elements in order, and return how many bytes that was."""
    return file.write(as_bytes(tensor))


def as_bytes(tensor: Tensor) -> memoryview:
    """Return the tensor's elements in order, in host memory."""
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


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


def map_tensor(shard: Path, name: str) -> Tensor:
    """Return a tensor that takes memory only while it is in use. Changing it leaves the file alone.

    The shard's header is parsed only once. `safe_open` parses it on every opening, and a quantised model's shard may
    list 20,000 tensors. A file that was kept open would keep all that was read from it in memory.
    """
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
