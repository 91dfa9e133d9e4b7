"""A preallocated key-value cache whose rows can be filled in groups and retired one by one."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer


class KeyValueStore:
    """Per layer, keys and values of shape [rows, heads, columns, head width].

    Prompts end at column `prompt_width`, so every row decodes into the same column.
    """

    def __init__(self, layers: int, rows: int, prompt_width: int, new_tokens: int) -> None:
        self._layers, self._rows, self._prompt_width = layers, rows, prompt_width
        self._columns = prompt_width + new_tokens
        self._buffers: dict[tuple[int, str], Tensor] = {}

    def window(self, rows: slice, start: int, end: int) -> Cache:
        """The cache of `rows`, holding the columns from `start` to `end`. The model appends at `end`."""
        return Cache(layers=[_Window(self, layer, rows, start, end) for layer in range(self._layers)])

    def move_row(self, source: int, target: int, end: int) -> None:
        for buffer in self._buffers.values():
            buffer[target, :, :end] = buffer[source, :, :end]

    def copy_first_row(self, columns: int, starts: list[int]) -> None:
        """Give every other row the first row's opening columns, at its own start."""
        for buffer in self._buffers.values():
            for row, start in enumerate(starts[1:], 1):
                buffer[row, :, start : start + columns] = buffer[0, :, :columns]

    def buffer(self, layer: int, kind: str, like: Tensor) -> Tensor:
        if (layer, kind) not in self._buffers:
            buffer = like.new_empty(self._rows, like.shape[1], self._columns, like.shape[3])
            buffer[:, :, : self._prompt_width] = 0  # padding is masked, but a masked NaN still spreads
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
