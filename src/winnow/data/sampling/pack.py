"""Cut and join rows of tokens into sequences.

Models treat a sequence's first tokens specially, so each opens at the start of a row, or else with BOS.
"""

from dataclasses import dataclass

import numpy as np

_LONG_ROW_SEQUENCES = 6  # sequences' worth of tokens
_WINDOWS = 3  # that a long row gives at first, besides its opening
_LEAST_ENDING = 512  # tokens; a shorter piece of a row, read without what led to it, is not worth opening a sequence


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    preamble: int = 0  # tokens of system prompt and tool definitions, which many rows share


class Sequences:
    """Sequences makes one sequence of each row.

    A row that is too long gives a window at a seeded place after its preamble.
    """

    def __init__(self, count: int, seq_len: int, bos_id: int | None, seed: int) -> None:
        self.done: list[list[int]] = []
        self._count, self._length, self._bos_id = count, seq_len, bos_id
        self._random = np.random.RandomState(seed)
        self._opening: list[int] = []
        self._added_tokens: list[int] = []  # per sequence, the tokens that are from no row

    @property
    def is_full(self) -> bool:
        return len(self.done) >= self._count

    @property
    def could_fill(self) -> bool:
        """Return whether `finish` would complete the sample with no further row."""
        return self.is_full

    @property
    def usable_tokens(self) -> int:
        """Return a number of tokens past which the next row can add nothing to the sample."""
        return self._length

    @property
    def row_tokens(self) -> int:
        return sum(map(len, self.done)) - sum(self._added_tokens)

    def add(self, row: Encoded) -> None:
        if len(row.ids) <= self._length:
            return self._emit(row.ids)
        step = self._step(row)
        last = len(row.ids) - step
        start = self._random.randint(min(max(row.preamble, len(self._opening)), last), last + 1)
        return self._emit(row.ids[start : start + step], self._opening)

    def finish(self) -> None:
        """Make the last sequences, once the rows have run out."""

    def _step(self, row: Encoded) -> int:
        """Return the number of the row's tokens in a sequence that opens in the middle of it."""
        self._opening = row.ids[:1] if row.ids[0] == self._bos_id else []
        return self._length - len(self._opening)

    def _emit(self, ids: list[int], opening: list[int] | None = None) -> None:
        if not self.is_full:
            self.done.append((opening or []) + ids)
            self._added_tokens.append(len(opening or []))


class PackedSequences(Sequences):
    """PackedSequences joins rows until a sequence is full.

    What is cut off is kept in reserve, in case the rows run out.
    """

    def __init__(self, count: int, seq_len: int, bos_id: int | None, seed: int) -> None:
        super().__init__(count, seq_len, bos_id, seed)
        self._pending: list[int] = []
        self._pending_added = 0
        self._reserve: list[int] = []

    @property
    def could_fill(self) -> bool:
        return self._missing_tokens <= 0

    @property
    def usable_tokens(self) -> int:
        return max(self._missing_tokens, 0) + (_LONG_ROW_SEQUENCES + 1) * self._length

    @property
    def _missing_tokens(self) -> int:
        return (self._count - len(self.done)) * self._length - len(self._pending) - len(self._reserve)

    def add(self, row: Encoded) -> None:
        ids, step = row.ids, self._step(row)
        is_mostly_preamble = len(ids) > self._length and row.preamble > self._length / 2
        if is_mostly_preamble or len(ids) > _LONG_ROW_SEQUENCES * self._length:
            ids = ids[: self._take_windows(row, step)]
        start = self._length - len(self._pending)
        self._pending += ids[:start]
        if len(self._pending) == self._length:
            self._emit_pending([])
            while start + step <= len(ids):
                self._emit(ids[start : start + step], self._opening)
                start += step
            # Or else a source of long rows would never show how one ends: its answer, after the reasoning.
            if len(ids) == len(row.ids) > self._length and len(ids) - start >= _LEAST_ENDING:
                self._pending = self._opening + ids[start:]
                self._pending_added = len(self._opening)
            else:
                self._keep(ids[start:])

    def finish(self) -> None:
        """Make the last sequences from the reserve. Only the very last can be short."""
        start = self._length - len(self._pending) if self._pending else 0
        if self._pending:
            self._emit_pending(self._reserve[:start])
        step = self._length - len(self._opening)
        for offset in range(start, len(self._reserve), step):
            self._emit(self._reserve[offset : offset + step], self._opening)

    def _emit_pending(self, rest: list[int]) -> None:
        self._emit(self._pending[self._pending_added :] + rest, self._pending[: self._pending_added])
        self._pending, self._pending_added = [], 0

    def _take_windows(self, row: Encoded, step: int) -> int:
        """Emit a few windows from all over the row, and return where its opening ends.

        The other windows go to the reserve, so that one row can't fill the sample.
        """
        count = max(1, (len(row.ids) - self._length) // step)
        first = len(row.ids) - count * step
        starts = sorted(first + step * self._random.permutation(count), key=lambda start: start < row.preamble)
        for place, start in enumerate(starts):
            if place < _WINDOWS:
                self._emit(row.ids[start : start + step], self._opening)
            else:
                self._keep(row.ids[start : start + step])
        return first

    def _keep(self, ids: list[int]) -> None:
        if not self.could_fill:
            self._reserve += ids
