"""Write safetensors a piece at a time. The library's writer needs a whole file's tensors in memory."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import torch
from torch import Tensor

from winnow.model.tensors.names import DTYPES, INDEX, SINGLE_FILE
from winnow.progress import progress
from winnow.store.files import whole_file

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
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": (starts[name], end)}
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
