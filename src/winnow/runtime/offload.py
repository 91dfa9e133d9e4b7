"""Somewhere to keep activations: on the device while they fit, and in files beyond that."""

import math
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from winnow.storage import explaining_writes
from winnow.tensors.shards import write_bytes


class Offloaded:
    """A tensor on a shelf. Its room is given back when this is dropped."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, place: Tensor | Path) -> None:
        self.shape, self.dtype, self._place = tuple(shape), dtype, place

    def get(self) -> Tensor:
        """On the device, or else a mapping of its file that takes memory only while in use. Writes go through."""
        if isinstance(self._place, Tensor):
            return self._place
        return torch.from_file(str(self._place), True, math.prod(self.shape), dtype=self.dtype).view(self.shape)

    def rows(self, rows: Tensor) -> Tensor:
        """On the device of `rows`."""
        whole = self.get()
        return whole.index_select(0, rows.to(whole.device)).to(rows.device)

    def add_to_rows(self, rows: Tensor, values: Tensor) -> None:
        whole = self.get()
        whole.index_add_(0, rows.to(whole.device), values.to(whole.device, whole.dtype))


class OffloadStore:
    def __init__(self, room_bytes: float, folder: Path) -> None:
        self._room, self._folder = room_bytes, folder
        self.files_written = 0

    def put(self, tensor: Tensor) -> Offloaded:
        if tensor.nbytes > self._room and tensor.numel():
            return self._in_file(tensor.shape, tensor.dtype, [tensor])
        self._room -= tensor.nbytes
        held = Offloaded(tensor.shape, tensor.dtype, tensor)
        weakref.finalize(held, self._give_back, tensor.nbytes)
        return held

    def join(self, pieces: Sequence[Offloaded], device: torch.device) -> Offloaded:
        """A new tensor with the rows of them all."""
        shape, dtype = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:]), pieces[0].dtype
        if math.prod(shape) * dtype.itemsize > self._room:
            return self._in_file(shape, dtype, (piece.get() for piece in pieces))
        return self.put(torch.cat([piece.get().to(device) for piece in pieces]))

    def _in_file(self, shape: Sequence[int], dtype: torch.dtype, pieces: Iterable[Tensor]) -> Offloaded:
        self.files_written += 1
        path = self._folder / f"{id(self)}-{self.files_written}.bin"
        with explaining_writes(path):
            self._folder.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                for piece in pieces:
                    write_bytes(file, piece)
        held = Offloaded(shape, dtype, path)
        weakref.finalize(held, path.unlink, missing_ok=True)
        return held

    def _give_back(self, size: int) -> None:
        self._room += size
