"""sample: a token file per calibration source, and one per held-out source."""

import logging
from pathlib import Path

from winnow.data import stdlib
from winnow.data.decontaminate import BenchmarkOverlap
from winnow.data.render import load_tokenizer
from winnow.data.sample import Sample, draw
from winnow.data.sources import Rows, arrow_rows, json_lines_rows, numbered_rows
from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.evaluate.benchmarks import read_tasks
from winnow.pipeline.job import Job
from winnow.pipeline.run import Source
from winnow.storage import read_record
from winnow.tensor_files import read_tensors

log = logging.getLogger(__name__)

_HELDOUT_SEQUENCES = 4  # per source, unless `heldout` is set


def sample_calibration(job: Job) -> None:
    source = job.artifacts.tokens[job.key]
    tasks = [task for name in source.decontaminate.values() for task in read_tasks(job.artifacts.task_file(name))]
    overlap = BenchmarkOverlap(task[part] for task in tasks for part in ("prompt", "canonical_solution"))
    sequences = source.spec.count * job.artifacts.settings.batch_size
    sample, pad_id = _draw(job, source, sequences, overlap, None)
    _require_all(job, "dataset", source, sample, sequences)
    _save(job, source, sample, pad_id)


def sample_heldout(job: Job) -> None:
    artifacts, settings = job.artifacts, job.artifacts.settings
    source = artifacts.heldout[job.key]
    used = {digest for key in artifacts.tokens for digest in read_tensors(artifacts.path("tokens", key))[1]["rows"]}
    sequences = source.spec.count * settings.batch_size if settings.heldout else _HELDOUT_SEQUENCES
    sample, pad_id = _draw(job, source, sequences, BenchmarkOverlap([]), used)
    if settings.heldout:
        _require_all(job, "heldout", source, sample, sequences)
    elif not sample.sequences:
        raise WinnowError(
            f"dataset={source.spec}: calibration uses every row, which leaves none to measure fidelity on. "
            "Lower the count, name other text in `heldout`, or set fidelity=false."
        )
    _save(job, source, sample, pad_id)


def _draw(
    job: Job, source: Source, sequences: int, overlap: BenchmarkOverlap, used: set[str] | None
) -> tuple[Sample, int]:
    settings = job.artifacts.settings
    tokenizer = load_tokenizer(job.model_folder, settings.trust_remote_code)
    sample = draw(
        _rows(job, source),
        tokenizer,
        sequences=sequences,
        seq_len=settings.seq_len,
        packing=settings.packing,
        seed=settings.seed,
        benchmarks=overlap,
        calibrated_on=used,
    )
    log.info("%s: used %d rows, skipped %s", source.spec.label, len(sample.row_digests), dict(sample.skipped))
    return sample, tokenizer.pad_token_id or tokenizer.eos_token_id or 0


def _rows(job: Job, source: Source) -> Rows:
    if source.kind == "stdlib":
        return numbered_rows(stdlib.NAME, list(stdlib.stdlib_rows()))
    if source.kind == "local":
        return json_lines_rows(source.files)
    record = job.artifacts.path("rows", job.artifacts.rows_key(source))
    files = read_record(record)["files"]
    if not all(Path(file).is_file() for file in files):
        raise WinnowError(f"{source.spec.label} has left the `datasets` cache. Delete {record} and run again.")
    return arrow_rows(source.spec.label, files)


def _require_all(job: Job, key: str, source: Source, sample: Sample, sequences: int) -> None:
    settings = job.artifacts.settings
    found, needed, unit = len(sample.sequences), sequences, "rows"
    if settings.packing:
        found, needed, unit = sum(map(len, sample.sequences)), sequences * settings.seq_len, "tokens"
    if found < needed:
        skipped = "".join(f"; {count} skipped ({reason})" for reason, count in sample.skipped.items())
        raise WinnowError(
            f"{key}={source.spec} needs {needed:,} {unit} for {sequences} sequences, and the source gives "
            f"{found:,} from {len(sample.row_digests)} rows{skipped}. Lower the count, batch_size or seq_len, "
            "or add rows."
        )


def _save(job: Job, source: Source, sample: Sample, pad_id: int) -> None:
    tokens = Tokens.padded(sample.sequences, job.artifacts.settings.seq_len, pad_id)
    vocabulary = job.artifacts.run.model.layout.vocabulary
    if len(outside := (tokens.input_ids >= vocabulary).nonzero()):
        sequence, position = outside[0].tolist()
        raise WinnowError(
            f"{source.spec.label}, sequence {sequence}, position {position}: the token id "
            f"{tokens.input_ids[sequence, position]} is outside the model's vocabulary of {vocabulary}. "
            "Check that the tokenizer belongs to the model."
        )
    tokens.save(job.output, rows=sample.row_digests, skipped=sample.skipped)
