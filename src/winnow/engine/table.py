"""Store a row for each calibration token, such as the inputs of a layer's experts."""

from torch import Tensor

from winnow.engine.offload import Offloaded, OffloadStore


class Table:
    """A table is filled in place, a batch at a time, so that it is never stored twice. It takes no room until then."""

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
