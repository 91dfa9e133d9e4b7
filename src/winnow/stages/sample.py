"""sample: a token file per calibration source, and one per held-out source."""

import os
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from winnow.data import stdlib
from winnow.data.corpus import Corpus, ListedRows, open_file
from winnow.data.decontaminate import BenchmarkOverlap
from winnow.data.render import load_tokenizer
from winnow.data.sample import Drawing, Sample, draw
from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.evaluate.benchmarks import read_tasks
from winnow.pipeline.job import Job
from winnow.resolve.run import Source
from winnow.storage import read_record, read_tensor_record

_HELDOUT_SEQUENCES = 4  # per source, unless `heldout` is set
_EXAMPLES = 3  # sequences that are kept as text too


def sample_calibration(job: Job) -> None:
    source = job.artifacts.tokens[job.key]
    tasks = [task for name in source.decontaminate.values() for task in read_tasks(job.artifacts.task_file(name))]
    overlap = BenchmarkOverlap((task["prompt"] for task in tasks), (task["canonical_solution"] for task in tasks))
    _sample(job, "dataset", source, _drawing(job, source, overlap))


def sample_heldout(job: Job) -> None:
    artifacts, source = job.artifacts, job.artifacts.heldout[job.key]
    used = {digest for key in artifacts.tokens for digest in read_tensor_record(artifacts.path("tokens", key))["rows"]}
    drawing = replace(_drawing(job, source, BenchmarkOverlap([])), calibrated_on=used)
    if artifacts.settings.heldout:
        _sample(job, "heldout", source, drawing)
    else:
        _sample(job, None, source, replace(drawing, sequences=_HELDOUT_SEQUENCES))


def _drawing(job: Job, source: Source, overlap: BenchmarkOverlap) -> Drawing:
    settings = job.artifacts.settings
    return Drawing(source.spec.count * settings.batch_size, settings.seq_len, settings.packing, settings.seed, overlap)


def _sample(job: Job, asking_key: str | None, source: Source, drawing: Drawing) -> None:
    """`asking_key` is the setting that gave the count. Without one, fewer sequences will do."""
    os.environ["RAYON_NUM_THREADS"] = str(job.threads)  # the tokenizer's
    corpus, warnings = _corpus(job, source)
    tokenizer = load_tokenizer(job.model_folder, job.artifacts.settings.trust_remote_code)
    sample = draw(corpus, tokenizer, drawing)
    if asking_key:
        _require_all(f"{asking_key}={source.spec}", sample, drawing)
    elif not sample.sequences:
        raise WinnowError(
            f"dataset={source.spec}: calibration uses every row, which leaves none to measure fidelity on. "
            "Lower the count, name other text in `heldout`, or set fidelity=false."
        )
    tokens = _checked_tokens(job, source, sample, tokenizer)
    tokens.save(
        job.output,
        rows=sample.row_digests,
        rows_available=len(corpus),
        skipped=sample.skipped,
        sequences=len(tokens),
        tokens=tokens.count,
        padding_tokens=tokens.input_ids.numel() - tokens.count,
        long_rows=sample.long_rows,
        cut_tokens=sample.cut_tokens,
        warnings=warnings + list(sample.warnings),
        examples=tokenizer.batch_decode(sample.sequences[:_EXAMPLES]),
    )


def _corpus(job: Job, source: Source) -> tuple[Corpus, list[str]]:
    """With what the user should know about it."""
    artifacts, settings, warnings = job.artifacts, job.artifacts.settings, []
    if source.kind == "stdlib":
        return Corpus([ListedRows(stdlib.NAME, list(stdlib.stdlib_rows()))]), []
    stores = [open_file(path, settings.text_rows, source.columns) for path in source.files]
    if source.kind == "hub":
        fetched = read_record(artifacts.path("rows", artifacts.rows_key(source)))
        stores = [open_file(artifacts.fetched_lines(source, fetched["is_whole"]))]
        stores[0].name, stores[0].unit = source.spec.label, "row"
        if not fetched["is_whole"]:
            warnings.append(
                f"It is larger than max_download_gb={settings.max_download_gb:g}, so it was sampled from runs of "
                f"rows in {fetched['pooled_shards']} of its {fetched['shards']} shards, and not uniformly"
            )
    corpus = Corpus(stores, source.columns, columns_optional=source.columns_optional, skips_faults=source.kind == "hub")
    if corpus.lacked_columns:
        warnings.append(
            f"Rows without the `columns` {', '.join(sorted(corpus.lacked_columns))} were read by their shape"
        )
    return corpus, warnings


def _require_all(setting: str, sample: Sample, drawing: Drawing) -> None:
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


def _checked_tokens(job: Job, source: Source, sample: Sample, tokenizer: PreTrainedTokenizerBase) -> Tokens:
    vocabulary = job.artifacts.run.model.layout.vocabulary
    # A padding token may have been added to the tokenizer alone.
    pad_id = next(
        own for own in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if own is not None and own < vocabulary
    )
    tokens = Tokens.padded(sample.sequences, job.artifacts.settings.seq_len, pad_id)
    if len(outside := (tokens.input_ids >= vocabulary).nonzero()):
        sequence, position = outside[0].tolist()
        raise WinnowError(
            f"{source.spec.label}, sequence {sequence}, position {position}: the token id "
            f"{tokens.input_ids[sequence, position]} is outside the model's vocabulary of {vocabulary}. "
            "Check that the tokenizer belongs to the model."
        )
    return tokens
