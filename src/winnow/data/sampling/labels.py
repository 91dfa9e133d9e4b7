"""Label each position of the drawn sequences by the token that it predicts: its kind, its row and its tool call."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import safe_open
from transformers import PreTrainedTokenizerBase

from winnow.data.kinds import NO_CALL, Kind, Span
from winnow.data.sampling.pack import Encoded, Sequences

_BOS = -1  # in place of a token's number, since a sequence may open with a BOS that is from no row
_KIND, _CALL, _ROW = range(3)


@dataclass(frozen=True)
class Labels:
    """Labels have one entry for each position that is not padding, sequence after sequence."""

    kinds: np.ndarray
    rows: np.ndarray  # numbered in the order of the draw
    calls: np.ndarray  # a number for each tool call that is whole in one sequence, and NO_CALL elsewhere

    @classmethod
    def load(cls, token_file: Path) -> Self:
        with safe_open(token_file, "numpy") as file:
            return cls(*(file.get_tensor(name) for name in ("kinds", "rows", "calls")))


class Labeller:
    """A labeller packs the numbers of rows' tokens as the draw packs the tokens, and so knows where each went."""

    def __init__(self, packing: type[Sequences], count: int, seq_len: int, seed: int, bos_id: int | None) -> None:
        self._numbers, self._bos_id = packing(count, seq_len, _BOS, seed), bos_id
        # Per run of tokens with the same labels, since most tokens of long rows are in no sequence:
        self._starts: list[np.ndarray] = []  # the number of its first token
        self._runs: list[np.ndarray] = []  # its kind, call and row
        self._tokens = self._calls = 0

    def add(self, row: Encoded, labels: np.ndarray) -> None:
        """Add a row with its `token_labels`."""
        numbers = list(range(self._tokens, self._tokens + len(row.ids)))
        if row.ids[0] == self._bos_id:
            numbers[0] = _BOS
        self._numbers.add(Encoded(numbers, row.preamble))
        starts = np.flatnonzero(np.append(True, (labels[1:] != labels[:-1]).any(1)))
        kinds, calls = labels[starts].T
        calls = np.where(calls == NO_CALL, NO_CALL, calls + self._calls)
        self._starts.append(self._tokens + starts)
        self._runs.append(np.stack([kinds, calls, np.full(len(starts), len(self._runs))], 1, dtype=np.int32))
        self._tokens, self._calls = self._tokens + len(labels), max(self._calls, int(calls.max()) + 1)

    def finish(self) -> Labels:
        self._numbers.finish()
        starts, runs = np.concatenate(self._starts), np.concatenate(self._runs)
        lengths, is_call = np.diff(starts, append=self._tokens), runs[:, _CALL] != NO_CALL
        call_lengths = np.bincount(runs[is_call, _CALL], lengths[is_call], minlength=self._calls)
        labels = np.concatenate(
            [_predicted(np.array(numbers), starts, runs, call_lengths) for numbers in self._numbers.done]
        )
        return Labels(labels[:, _KIND].astype(np.int8), *(labels[:, part].astype(np.int32) for part in (_ROW, _CALL)))


def token_labels(
    tokenizer: PreTrainedTokenizerBase, row: Encoded, text: str, spans: Sequence[Span] | None
) -> np.ndarray:
    """Return the kind and call of each token, and of whatever follows the row. Without spans, it is plain text."""
    labels = np.tile([Kind.ANSWER_TEXT if spans is None else Kind.PROMPT, NO_CALL], (len(row.ids) + 1, 1))
    if not spans:
        return labels
    characters = np.tile([Kind.PROMPT, NO_CALL], (len(text), 1))
    for span in spans:
        characters[span.start : span.end] = span.kind, span.call
    ids, offsets = _with_offsets(tokenizer, text, spans)
    first = next((first for first in range(len(row.ids) - len(ids) + 1) if row.ids[first] == ids[0]), 0)
    starts, lasts = offsets[:, 0].clip(max=len(text) - 1), (offsets[:, 1] - 1).clip(min=0)
    # A token that joins a span to the whitespace before or after it belongs to the span.
    found = np.where(characters[lasts, :1] == Kind.PROMPT, characters[starts], characters[lasts])
    labels[first : first + len(ids)] = found
    labels[first + len(ids) : -1] = found[-1]  # the end-of-text that a row without a template is given
    return labels


def _with_offsets(tokenizer: PreTrainedTokenizerBase, text: str, spans: Sequence[Span]) -> tuple[list[int], np.ndarray]:
    """Return the text's tokens, and the characters at which each starts and ends."""
    if tokenizer.is_fast:
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], np.array(encoded["offset_mapping"])
    # Others give no offsets, so count the tokens before each edge of a span, and place each token at its edge.
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    starts = np.zeros(len(ids), dtype=int)

    def shared(character: int, token: int, edge: int) -> tuple[int, int]:
        """Return how many tokens of the text between two places are the whole text's, and how many are not."""
        part = tokenizer.encode(text[character:edge], add_special_tokens=False, verbose=False)
        count = sum(takewhile(bool, map(operator.eq, part, ids[token : token + len(part)])))
        return token + count, len(part) - count

    last = (0, 0)  # the character and token of the last edge that lay between two tokens
    for edge in sorted({edge for span in spans for edge in (span.start, span.end)} - {len(text)}):
        # Starting from the text's beginning for every edge would take quadratic time.
        token, others = shared(*last, edge)
        if (others > 1 or token == last[1]) and last != (
            0,
            0,
        ):  # some tokenizers put a space before whatever they are given
            token, others = shared(0, 0, edge)
        starts[token:] = edge
        last = last if others else (edge, token)
    return ids, np.stack([starts, starts + 1], 1)


def _predicted(numbers: np.ndarray, starts: np.ndarray, runs: np.ndarray, call_lengths: np.ndarray) -> np.ndarray:
    """Return, for each position of a sequence, the labels of the next token in its row."""
    following = np.append(numbers[1:], _BOS)
    targets = np.where(numbers == _BOS, following, numbers + 1)
    if targets[-1] == _BOS:  # a row of which only BOS fits
        targets[-1] = targets[-2]
    labels = runs[np.searchsorted(starts, targets, "right") - 1]
    calls = np.where((targets == following) & (numbers != _BOS), labels[:, _CALL], NO_CALL)
    present, counts = np.unique(calls[calls != NO_CALL], return_counts=True)
    labels[:, _CALL] = np.where(np.isin(calls, present[counts == call_lengths[present]]), calls, NO_CALL)
    return labels
