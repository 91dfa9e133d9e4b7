"""Check the sequences that were drawn from a source, and write them as a token file."""

from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from winnow.data.sampling.sample import Drawing, Sample
from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.model.tensors.files import write_tensors

_EXAMPLES = 3  # sequences that are kept as text too


def require_all(setting: str, sample: Sample, drawing: Drawing) -> None:
    """Refuse a sample that is smaller than `setting`, such as `dataset=a.jsonl:8`, requested."""
    tokens = sum(map(len, sample.sequences))
    found, needed, unit = len(sample.sequences), drawing.sequences, "rows"
    if drawing.packing:
        found, needed, unit = tokens, drawing.sequences * drawing.seq_len, "tokens"
    if found < needed:
        skipped = "".join(f"; {count:,} skipped ({reason})" for reason, count in sample.skipped.items())
        raise WinnowError(
            f"{setting} needs {needed:,} {unit} for {drawing.sequences:,} sequences, and the source gives {tokens:,} "
            f"tokens from {len(sample.row_digests):,} rows{skipped}. Lower the count, batch_size or seq_len, "
            "or add rows."
        )


def padded_tokens(
    source_label: str, sample: Sample, tokenizer: PreTrainedTokenizerBase, seq_len: int, vocabulary: int
) -> Tokens:
    """Pad the sample's sequences, and refuse any token that is outside the model's vocabulary."""
    # A padding token may have been added to the tokenizer alone.
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    pad_id = next(token for token in candidates if token is not None and token < vocabulary)
    tokens = Tokens.padded(sample.sequences, seq_len, pad_id)
    if len(outside := (tokens.input_ids >= vocabulary).nonzero()):
        sequence, position = outside[0].tolist()
        raise WinnowError(
            f"{source_label}, sequence {sequence}, position {position}: the token id "
            f"{tokens.input_ids[sequence, position]} is outside the model's vocabulary of {vocabulary}. "
            "Check that the tokenizer belongs to the model."
        )
    return tokens


def write_token_file(
    path: Path,
    tokens: Tokens,
    sample: Sample,
    tokenizer: PreTrainedTokenizerBase,
    rows_available: int,
    warnings: list[str],
    revision: int,
) -> None:
    """Write the tokens with the record from which `data.csv` and `data.md` are made."""
    labels = {name: torch.from_numpy(values) for name, values in vars(sample.labels).items()} if sample.labels else {}
    write_tensors(
        path,
        vars(tokens) | labels,
        sampling_revision=revision,
        rows=sample.row_digests,
        rows_available=rows_available,
        skipped=sample.skipped,
        sequences=len(tokens),
        tokens=tokens.count,
        padding_tokens=tokens.input_ids.numel() - tokens.count,
        long_rows=sample.long_rows,
        cut_tokens=sample.cut_tokens,
        warnings=warnings + list(sample.warnings),
        warned_rows=sample.warnings,
        examples=tokenizer.batch_decode(sample.sequences[:_EXAMPLES]),
    )
