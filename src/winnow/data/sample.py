"""Draw sequences from a source's rows."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from winnow.data.decontaminate import BenchmarkOverlap
from winnow.data.render import encode
from winnow.data.rows import recognise
from winnow.data.sources import Rows
from winnow.errors import WinnowError, first_line


@dataclass
class Sample:
    sequences: list[list[int]] = field(default_factory=list)
    row_digests: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # rows, by reason


def draw(
    rows: Rows,
    tokenizer: PreTrainedTokenizerBase,
    *,
    sequences: int,
    seq_len: int,
    packing: bool,
    seed: int,
    benchmarks: BenchmarkOverlap,
    calibrated_on: Container[str] | None = None,
) -> Sample:
    """Up to `sequences` sequences, from rows in a seeded uniform order.

    With `calibrated_on`, the digests of the calibration rows, the draw is a held-out one. It starts from the
    other end of the order, so it stays the same as calibration grows.
    """
    sample = Sample()
    order = np.random.RandomState(seed).permutation(rows.count)  # NumPy freezes this generator's stream

    def encoded_rows() -> Iterator[list[int]]:
        for index in map(int, order if calibrated_on is None else order[::-1]):
            try:
                example = recognise(rows.read(index))
                if not example.content.strip():
                    sample.skipped["empty"] += 1
                elif example.digest in (calibrated_on or ()):
                    sample.skipped["used for calibration"] += 1
                elif benchmarks.found_in(example.content):
                    sample.skipped["overlaps a benchmark"] += 1
                else:
                    sample.row_digests.append(example.digest)
                    yield encode(tokenizer, example)
            except ValueError as error:
                raise WinnowError(f"{rows.place(index)}: {error}.") from error
            except (TemplateError, TypeError) as error:
                raise WinnowError(
                    f"{rows.place(index)}: the model's chat template or tokenizer refuses this row "
                    f"({first_line(error)}). Mend or remove it."
                ) from error

    if packing:
        filled = pack(encoded_rows(), seq_len, tokenizer.bos_token_id)
    else:
        filled = (ids[:seq_len] for ids in encoded_rows())
    sample.sequences = list(islice(filled, sequences))
    return sample


def pack(rows: Iterable[list[int]], seq_len: int, bos_id: int | None) -> Iterator[list[int]]:
    """Join rows into sequences of `seq_len` tokens. Only the last can be shorter.

    Models treat a sequence's first tokens specially, so a sequence opens at the start of a row: the rest of
    the row that overflows is dropped, unless it fills whole sequences by itself.
    """
    sequence: list[int] = []
    for ids in rows:
        room = seq_len - len(sequence)
        sequence += ids[:room]
        if len(sequence) < seq_len:
            continue
        yield sequence
        sequence = []
        opening = ids[:1] if ids[0] == bos_id else []
        step = seq_len - len(opening)
        for start in range(room, len(ids) - step + 1, step):
            yield opening + ids[start : start + step]
    if sequence:
        yield sequence
