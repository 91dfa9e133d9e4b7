"""Define a preallocated key-value cache, whose rows can be filled in groups and retired one by one."""

import inspect
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer


def cache_argument(model: Any) -> str:
    """Return the name of the model's argument for its cache, which differs between versions of transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class KeyValueStore:
    """A KeyValueStore holds each layer's keys and values, [rows, heads, columns, head width].

    Every row decodes into the same column.
    """

    def __init__(self, layers: int, rows: int, columns: int, zeroed_columns: int) -> None:
        self._layers, self.rows, self.columns, self._zeroed_columns = layers, rows, columns, zeroed_columns
        self._buffers: dict[tuple[int, str], Tensor] = {}

    @property
    def size_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def fixed(self, rows: int, columns: int, column: Tensor) -> Cache:
        """Return a cache of a fixed shape, for a device graph. The model writes at `column`, a tensor on the device."""
        return Cache(layers=[_Fixed(self, layer, rows, columns, column) for layer in range(self._layers)])

    def window(self, rows: slice, start: int, end: int) -> Cache:
        """Return the cache of `rows`, with the columns from `start` to `end`. The model appends at `end`."""
        return Cache(layers=[_Window(self, layer, rows, start, end) for layer in range(self._layers)])

    def move_row(self, source: int, target: int, end: int) -> None:
        for buffer in self._buffers.values():
            buffer[target, :, :end] = buffer[source, :, :end]

    def copy_first_row(self, columns: int, starts: list[int]) -> None:
        """Copy the first row's first `columns` into every other row, at that row's start."""
        for buffer in self._buffers.values():
            for row, start in enumerate(starts[1:], 1):
                buffer[row, :, start : start + columns] = buffer[0, :, :columns]

    def buffer(self, layer: int, kind: str, like: Tensor) -> Tensor:
        if (layer, kind) not in self._buffers:
            buffer = like.new_empty(self.rows, like.shape[1], self.columns, like.shape[3])
            buffer[:, :, : self._zeroed_columns] = 0
            self._buffers[layer, kind] = buffer
        return self._buffers[layer, kind]


class _Window(DynamicLayer):
    def __init__(self, store: KeyValueStore, layer: int, rows: slice, start: int, end: int) -> None:
        super().__init__()
        self._store, self._layer, self._rows, self._start, self._end = store, layer, rows, start, end

    def get_seq_length(self) -> int:
        return self._end - self._start

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        old_end, self._end = self._end, self._end + keys.shape[2]

        def append(kind: str, states: Tensor) -> Tensor:
            buffer = self._store.buffer(self._layer, kind, states)[self._rows]
            buffer[:, :, old_end : self._end] = states
            return buffer[:, :, self._start : self._end]

        return append("keys", keys), append("values", values)


class _Fixed(DynamicLayer):
    def __init__(self, store: KeyValueStore, layer: int, rows: int, columns: int, column: Tensor) -> None:
        super().__init__()
        self._store, self._layer, self._rows, self._columns, self._column = store, layer, rows, columns, column

    def get_seq_length(self) -> int:
        return self._columns - 1

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        def write(kind: str, states: Tensor) -> Tensor:
            buffer = self._store.buffer(self._layer, kind, states)[: self._rows, :, : self._columns]
            return buffer.index_copy_(2, self._column, states)

        return write("keys", keys), write("values", values)
