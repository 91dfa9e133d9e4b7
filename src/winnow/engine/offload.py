"""Store activations on the device while they fit, then in host memory, and in files beyond that."""

import math
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from winnow.engine.background import BackgroundWorker, adopt
from winnow.engine.devices import CPU
from winnow.model.tensors.files import write_bytes
from winnow.model.tensors.transfer import uses_pinned_memory
from winnow.store.files import explaining_writes

Tier = Literal["device", "host", "disk"]

_ZEROS_BYTES = 2**24  # written at once
_MOST_PINNED_WASTE = 1.25  # torch rounds a pinned allocation up to a power of two


class Offloaded:
    """Refers to a tensor in an `OffloadStore`. Its room is given back when it is dropped."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, tier: Tier, place: Tensor | Path | None) -> None:
        self.shape, self.dtype, self.tier = tuple(shape), dtype, tier
        self._place = place
        self._arrival: Future[None] | None = None  # of a write in the background
        self._prefetched: Future[Tensor] | None = None

    def get(self) -> Tensor:
        """Return the tensor where it is stored, so that writes go through. A file is mapped only while it is in use."""
        if self._arrival:
            self._arrival.result()
        if isinstance(self._place, Tensor):
            return self._place
        return torch.from_file(str(self._place), True, math.prod(self.shape), dtype=self.dtype).view(self.shape)

    def copy_to(self, device: torch.device) -> Tensor:
        """Return a copy on the device, which may be the one that `OffloadStore.prefetch` began."""
        prefetched, self._prefetched = self._prefetched, None
        if prefetched is None:
            return self.get().to(device, copy=True)
        adopt([prefetched.result()])
        return prefetched.result()

    def rows(self, rows: Tensor) -> Tensor:
        """Return those rows, on the device of `rows`."""
        whole = self.get()
        return whole.index_select(0, rows.to(whole.device)).to(rows.device)

    def add_to_rows(self, rows: Tensor, values: Tensor) -> None:
        whole = self.get()
        whole.index_add_(0, rows.to(whole.device), values.to(whole.device, whole.dtype))


class OffloadStore:
    """A store puts each tensor in the fastest tier that has room. On a CPU the first two are separate shares."""

    def __init__(self, device_bytes: float, folder: Path, device: torch.device = CPU) -> None:
        self._folder, self._device = folder, device
        self._limits: dict[Tier, float] = {"device": device_bytes, "host": 0, "disk": math.inf}
        self._used: dict[Tier, int] = dict.fromkeys(self._limits, 0)
        self._kept_for_hot: dict[Tier, float] = dict.fromkeys(self._limits, 0)  # and not yet taken
        self._lock = threading.RLock()  # a tensor may be dropped on any thread
        self._reader, self._writer = BackgroundWorker(device), BackgroundWorker(device)
        self._writing: Future[None] | None = None
        self.peak_bytes = dict(self._used)
        self.peak_total_bytes = self.files_written = 0

    def set_limits(self, device_bytes: float, host_bytes: float, hot_bytes: float = 0) -> None:
        """Change the room for the tensors that are stored from now on.

        `hot_bytes` of the fastest tier that can hold them are kept for hot tensors, which are read far more often
        than the others but may be stored last.
        """
        self._limits |= {"device": device_bytes, "host": host_bytes}
        tier = next(tier for tier, limit in self._limits.items() if hot_bytes <= limit)
        self._kept_for_hot = dict.fromkeys(self._limits, 0.0) | {tier: hot_bytes}

    def put(self, tensor: Tensor) -> Offloaded:
        """Store the tensor. It is not copied if it is on the device and has room there."""
        stored = self._reserve(tensor.shape, tensor.dtype)
        self._move(tensor, stored, may_pin=False)
        return stored

    def put_later(self, tensor: Tensor) -> Offloaded:
        """Store a batch's output while the next batch runs. Its error is raised by the next such call, or by `wait`."""
        self.wait()  # so that at most one tensor is on its way
        stored = self._reserve(tensor.shape, tensor.dtype)
        if stored.tier == "device":
            self._move(tensor, stored, may_pin=False)
        else:
            stored._arrival = self._writing = self._writer.submit(lambda: self._move(tensor, stored, may_pin=True))
        return stored

    def wait(self) -> None:
        """Wait for the tensor that is being stored, if there is one."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def prefetch(self, stored: Offloaded) -> None:
        """Begin the copy that the tensor's next `copy_to` returns."""
        if stored.tier != "device":
            stored._prefetched = self._reader.submit(lambda: stored.get().to(self._device, copy=True))

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, is_hot: bool = False) -> Offloaded:
        """Return a new tensor to fill in place."""
        stored = self._reserve(shape, dtype, is_hot)
        if isinstance(stored._place, Path):  # written out, since a full disk kills a process that writes to a mapping
            _write_file(stored._place, _zero_bytes(math.prod(shape) * dtype.itemsize))
        else:
            stored._place = torch.zeros(shape, dtype=dtype, device=self._device if stored.tier == "device" else CPU)
        return stored

    def join(self, pieces: Sequence[Offloaded], is_hot: bool = False) -> Offloaded:
        """Return a new tensor with the rows of them all."""
        shape = sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:]
        joined, start = self.zeros(shape, pieces[0].dtype, is_hot), 0
        for piece in pieces:
            joined.get()[start : start + piece.shape[0]] = piece.get()
            start += piece.shape[0]
        return joined

    def _reserve(self, shape: Sequence[int], dtype: torch.dtype, is_hot: bool = False) -> Offloaded:
        size = math.prod(shape) * dtype.itemsize

        def has_room(tier: Tier) -> bool:
            barred = 0 if is_hot else max(0, self._kept_for_hot[tier])
            return not size or self._used[tier] + size + barred <= self._limits[tier]

        with self._lock:
            tier = next(filter(has_room, self._limits))
            self._used[tier] += size
            self._kept_for_hot[tier] -= is_hot * size
            self.peak_bytes[tier] = max(self.peak_bytes[tier], self._used[tier])
            self.peak_total_bytes = max(self.peak_total_bytes, sum(self._used.values()))
            self.files_written += tier == "disk"
            path = self._folder / f"{id(self)}-{self.files_written}.bin" if tier == "disk" else None
        stored = Offloaded(shape, dtype, tier, path)
        weakref.finalize(stored, self._release, tier, size, is_hot, path)
        return stored

    def _release(self, tier: Tier, size: int, is_hot: bool, path: Path | None) -> None:
        with self._lock:
            self._used[tier] -= size
            self._kept_for_hot[tier] += is_hot * size
        if path and path.exists():  # its write may have failed
            path.unlink()

    def _move(self, tensor: Tensor, stored: Offloaded, may_pin: bool) -> None:
        """Only batches are pinned: torch keeps freed pinned memory for the same size, and their sizes recur."""
        if isinstance(stored._place, Path):
            _write_file(stored._place, [tensor])
        elif stored.tier == "device":
            stored._place = tensor.to(self._device)
        else:
            rounded = 1 << (tensor.nbytes - 1).bit_length()
            pins = may_pin and uses_pinned_memory(tensor.device) and rounded <= _MOST_PINNED_WASTE * tensor.nbytes
            stored._place = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=pins).copy_(tensor)


def _write_file(path: Path, pieces: Iterable[Tensor]) -> None:
    with explaining_writes(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for piece in pieces:
                write_bytes(file, piece)


def _zero_bytes(size: int) -> Iterator[Tensor]:
    zeros = torch.zeros(min(size, _ZEROS_BYTES), dtype=torch.uint8)
    return (zeros[: size - start] for start in range(0, size, _ZEROS_BYTES))


class Table:
    """A table stores a row for each calibration token, such as the inputs of a layer's experts.

    It is filled in place, a batch at a time, so that it is never stored twice. It takes no room until then.
    """

    def __init__(self, offload: OffloadStore, rows: int, is_hot: bool = False) -> None:
        self._offload, self._rows, self._is_hot = offload, rows, is_hot
        self._stored: Offloaded | None = None
        self._filled = 0

    @property
    def stored(self) -> Offloaded:
        assert self._stored is not None
        return self._stored

    def append(self, values: Tensor) -> slice:
        """Store the next rows, and return their places."""
        if self._stored is None:
            self._stored = self._offload.zeros((self._rows, values.shape[1]), values.dtype, self._is_hot)
        rows, self._filled = slice(self._filled, self._filled + len(values)), self._filled + len(values)
        self._stored.get()[rows].copy_(values)
        return rows
