"""Tokenise rendered rows: most whole, and of a very long one only as much as a draw can use.

A tokenizer takes hundreds of bytes of memory for each character that it is given at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from winnow.data.chat.template import Rendered
from winnow.data.kinds import NO_CALL, Span
from winnow.data.sampling.labels import token_labels
from winnow.data.sampling.pack import Encoded

MOST_WHOLE_CHARACTERS = 2**20  # of a row that is tokenised whole
_LEAST_PIECE_CHARACTERS = 2**16
_PIECE_CHARACTERS_PER_TOKEN = 32  # of a sequence, so that few sequences run from one piece into another
_LEAST_PIECES = 4  # so that windows come from all over the row


def encode(tokenizer: PreTrainedTokenizerBase, rows: Sequence[Rendered]) -> list[Encoded]:
    """Return each row's tokens. Text without a template gets the tokenizer's special tokens and an end-of-text."""
    templated = iter(_ids(tokenizer, [row.text for row in rows if row.is_templated], False))
    plain = iter(_ids(tokenizer, [row.text for row in rows if not row.is_templated], True))
    begin, end, encoded = tokenizer.bos_token_id, tokenizer.eos_token_id, []
    for row in rows:
        ids = next(templated if row.is_templated else plain)
        if ids[:2] == [begin, begin] and not row.is_templated:  # text that was put through a template before
            ids = ids[1:]
        if not row.is_templated and end is not None and ids[-1:] != [end]:
            ids.append(end)
        encoded.append(Encoded(ids, len(ids) * row.preamble // max(1, len(row.text))))
    return encoded


def _ids(tokenizer: PreTrainedTokenizerBase, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    if not texts:
        return []
    return tokenizer(texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False)[
        "input_ids"
    ]


@dataclass(frozen=True)
class Excerpt:
    row: Encoded
    labels: np.ndarray  # as `token_labels` gives them
    omitted_tokens: int = 0  # an estimate


def excerpt(
    tokenizer: PreTrainedTokenizerBase,
    rendered: Rendered,
    spans: Sequence[Span] | None,
    *,
    least_tokens: int,
    seq_len: int,
    seed: int,
) -> Excerpt:
    """Return the row's first piece and seeded others, in the row's order, with `least_tokens` if it has so many."""
    size = min(max(_PIECE_CHARACTERS_PER_TOKEN * seq_len, _LEAST_PIECE_CHARACTERS), MOST_WHOLE_CHARACTERS)
    first, *others = _pieces(rendered.text, size)
    shuffled = [others[place] for place in np.random.RandomState([seed, len(rendered.text)]).permutation(len(others))]
    chosen: dict[range, list[int]] = {}
    tokens = 0
    for piece in (first, *sorted(shuffled, key=lambda piece: piece.stop <= rendered.preamble)):
        if tokens >= least_tokens and len(chosen) >= _LEAST_PIECES:
            break
        if ids := _piece_ids(tokenizer, rendered, piece):
            chosen[piece], tokens = ids, tokens + len(ids)
    row_ids: list[int] = []
    labels, preamble = np.empty((1, 2), np.int32), 0
    parts = []
    for piece in sorted(chosen, key=lambda piece: piece.start):
        row_ids += (ids := chosen[piece])
        preamble += len(ids) * len(range(piece.start, min(piece.stop, rendered.preamble))) // len(piece)
        text = rendered.text[piece.start : piece.stop]
        labels = token_labels(tokenizer, Encoded(ids), text, None if spans is None else _within(piece, spans))
        parts.append(labels[:-1])
    characters = sum(map(len, chosen))
    omitted = tokens * (len(rendered.text) - characters) // max(1, characters)
    return Excerpt(Encoded(row_ids, preamble), np.concatenate([*parts, labels[-1:]]), omitted)


def _pieces(text: str, size: int) -> list[range]:
    """Cut the text after a line break or before a space where it has one, so that no word or special token is split."""
    pieces, start = [], 0
    while (limit := start + size) < len(text):
        middle = limit - size // 2
        end = text.rfind("\n", middle, limit) + 1 or max(0, text.rfind(" ", middle, limit)) or limit
        pieces.append(range(start, start := end))
    return [*pieces, range(start, len(text))]


def _piece_ids(tokenizer: PreTrainedTokenizerBase, rendered: Rendered, piece: range) -> list[int]:
    """Return a piece's tokens. Those that `encode` adds around a text go around the whole row alone."""
    text, end = rendered.text[piece.start : piece.stop], tokenizer.eos_token_id
    ids = encode(tokenizer, [replace(rendered, text=text, is_templated=rendered.is_templated or piece.start > 0)])[
        0
    ].ids
    if rendered.is_templated or end is None:
        return ids
    if piece.start == 0:
        return ids[:-1]
    return [*ids, end] if piece.stop == len(rendered.text) and ids[-1:] != [end] else ids


def _within(piece: range, spans: Sequence[Span]) -> list[Span]:
    """Return the spans' parts in a piece, counted from its start. A call that is cut is no longer one."""
    parts = ((span, max(span.start, piece.start), min(span.end, piece.stop)) for span in spans)
    return [
        Span(start - piece.start, end - piece.start, span.kind, span.call if (start, end) == span[:2] else NO_CALL)
        for span, start, end in parts
        if start < end
    ]
