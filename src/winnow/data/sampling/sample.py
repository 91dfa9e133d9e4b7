"""Draw sequences from a source's rows."""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from transformers import PreTrainedTokenizerBase

from winnow.data.chat.template import ChatTemplate, Rendered
from winnow.data.rows.shapes import Example
from winnow.data.rows.values import RowFault
from winnow.data.sampling.decontaminate import BenchmarkOverlap
from winnow.data.sampling.encode import MOST_WHOLE_CHARACTERS, Excerpt, encode, excerpt
from winnow.data.sampling.labels import Labeller, Labels, token_labels
from winnow.data.sampling.pack import Encoded, PackedSequences, Sequences
from winnow.data.sources.corpus import Corpus

_FIRST_PASS_ROWS = 256  # rows; the sizes of later passes are estimated from what these gave
_BATCH_CHARACTERS = 2**19  # tokenised at once, at most
_SPARED_SHARE = 1 / 8  # of the rows, left to be held out if the others suffice
_NO_SPANS = (
    "The assistant's turns can't be found in some rows, so a refit takes all their tokens for prompt, "
    "and answer_kl leaves those rows out"
)


@dataclass
class Sample:
    sequences: list[list[int]] = field(default_factory=list)
    row_digests: list[str] = field(default_factory=list)
    long_rows: int = 0  # longer than a sequence
    cut_tokens: int = 0  # of the rows used, in no sequence; estimated for what an excerpt omits
    skipped: Counter[str] = field(default_factory=Counter)  # rows, by reason
    warnings: Counter[str] = field(default_factory=Counter)  # rows used, by what the template did to them
    labels: Labels | None = None  # None if there is no sequence


@dataclass(frozen=True)
class Drawing:
    sequences: int
    seq_len: int
    packing: bool
    seed: int
    benchmarks: BenchmarkOverlap
    # The digests of the calibration rows. With these, the draw is a held-out one.
    calibrated_on: Container[str] | None = None


@dataclass
class _Candidate:
    """A _Candidate holds a rendered row, or why it is skipped. Rows are prepared ahead, and counted when used."""

    position: int
    example: Example
    digest: str
    outcome: Rendered | RowFault | str


def draw(corpus: Corpus, tokenizer: PreTrainedTokenizerBase, drawing: Drawing) -> Sample:
    """Return up to `drawing.sequences` sequences, from rows in a seeded uniform order."""
    kind = PackedSequences if drawing.packing else Sequences
    filling, sample = kind(drawing.sequences, drawing.seq_len, tokenizer.bos_token_id, drawing.seed), Sample()
    labeller = Labeller(kind, drawing.sequences, drawing.seq_len, drawing.seed, tokenizer.bos_token_id)
    spared_from = len(corpus) - max(1, int(_SPARED_SHARE * len(corpus)))
    template, characters = ChatTemplate(tokenizer), min(_BATCH_CHARACTERS, drawing.sequences * drawing.seq_len)
    passes = (
        _candidates(corpus, positions, template, drawing)
        for positions in _positions_by_pass(len(corpus), drawing, filling)
    )
    rows = chain.from_iterable(_encoded(candidates, tokenizer, characters) for candidates in passes)
    for seen, (candidate, row) in enumerate(rows, 1):
        if isinstance(candidate.outcome, RowFault):
            corpus.refuse(candidate.position, candidate.outcome)
        elif isinstance(candidate.outcome, str):
            sample.skipped[candidate.outcome] += 1
        elif row is None or row.ids:
            spans = template.answer_spans(candidate.example, candidate.outcome) if candidate.example.messages else None
            if candidate.example.messages and spans is None:
                sample.warnings[_NO_SPANS] += 1
                spans = []
            if row is None:
                sizes = {"least_tokens": filling.usable_tokens, "seq_len": drawing.seq_len}
                used = excerpt(tokenizer, candidate.outcome, spans, seed=drawing.seed, **sizes)
            else:
                used = Excerpt(row, token_labels(tokenizer, row, candidate.outcome.text, spans))
            filling.add(used.row)
            labeller.add(used.row, used.labels)
            sample.row_digests.append(candidate.digest)
            sample.warnings.update(candidate.outcome.warnings)
            sample.long_rows += len(used.row.ids) + used.omitted_tokens > drawing.seq_len
            sample.cut_tokens += len(used.row.ids) + used.omitted_tokens
        if filling.is_full or (seen >= spared_from and filling.could_fill):
            break
    filling.finish()
    sample.sequences, sample.skipped = filling.done, corpus.skipped + sample.skipped
    sample.cut_tokens -= filling.row_tokens
    sample.labels = labeller.finish() if sample.sequences else None
    return sample


def _positions_by_pass(count: int, drawing: Drawing, filling: Sequences) -> Iterator[list[int]]:
    """Yield the rows' positions in a seeded order, in lists that each take one pass over the files."""
    order = np.random.RandomState(drawing.seed).permutation(count)  # NumPy freezes this generator's stream
    if drawing.calibrated_on is not None:
        order = order[::-1]  # so that it stays the same as calibration grows
    start, size = 0, _FIRST_PASS_ROWS
    while positions := order[start : start + size].tolist():
        yield positions
        start += size
        expected = start * (drawing.sequences / len(filling.done) - 1) if filling.done else start
        size = _FIRST_PASS_ROWS + int(expected)


def _candidates(corpus: Corpus, positions: list[int], template: ChatTemplate, drawing: Drawing) -> Iterator[_Candidate]:
    for position, example in zip(positions, corpus.take(positions), strict=True):
        digest = example.digest
        yield _Candidate(position, example, digest, _outcome(example, digest, template, drawing))


def _outcome(example: Example, digest: str, template: ChatTemplate, drawing: Drawing) -> Rendered | RowFault | str:
    if digest in (drawing.calibrated_on or ()):
        return "used for calibration"
    if drawing.benchmarks.found_in(example.content):
        return "overlaps a benchmark"
    try:
        rendered = template.render(example)
        rendered.text.encode()
    except UnicodeEncodeError:
        return RowFault("it holds half of a Unicode surrogate pair, which is no text. Mend or remove it")
    except RowFault as fault:
        return fault
    return rendered


def _encoded(
    candidates: Iterator[_Candidate], tokenizer: PreTrainedTokenizerBase, characters: int
) -> Iterator[tuple[_Candidate, Encoded | None]]:
    """Yield each candidate with its tokens, or with None if it is skipped or too long to be tokenised whole."""
    while batch := _next_batch(candidates, characters):
        whole = {
            item.position: item.outcome
            for item in batch
            if isinstance(item.outcome, Rendered) and len(item.outcome.text) <= MOST_WHOLE_CHARACTERS
        }
        rows = dict(zip(whole, encode(tokenizer, list(whole.values())), strict=True))
        yield from ((item, rows.get(item.position)) for item in batch)


def _next_batch(candidates: Iterator[_Candidate], most_characters: int) -> list[_Candidate]:
    batch, characters = [], 0
    for candidate in candidates:
        batch.append(candidate)
        characters += len(candidate.outcome.text) if isinstance(candidate.outcome, Rendered) else 0
        if characters >= most_characters:
            break
    return batch
