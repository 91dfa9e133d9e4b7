"""observe: statistics and a probe for each source that has none yet.

Snakemake deletes a job's declared output before it runs, so that is only a manifest of the store.
"""

import logging
import operator
import shutil
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

from torch import Tensor

from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.observe.probe import Probe
from winnow.observe.store import parsed_form, stored_form
from winnow.pipeline.job import Job
from winnow.progress import progress
from winnow.runtime.devices import CPU
from winnow.storage import read_tensor_record, write_record
from winnow.tensors.files import read_tensors, write_tensors

log = logging.getLogger(__name__)


def observe_sources(job: Job) -> None:
    missing = _missing(job)
    if job.artifacts.settings.shards > 1:
        for key in missing:
            _join_shards(job, key)
    elif missing:
        for key in _observe(job, missing):
            _store(job, key)
    for key in _missing(job):  # observed by an earlier attempt
        _store(job, key)
    write_record(job.output, {"statistics": list(job.artifacts.statistics.values())})


def observe_shard(job: Job) -> None:
    """One run of each source's sequences, all in one file."""
    missing = _missing(job)
    list(_observe(job, missing) if missing else ())
    layers = [(key, path) for key in missing for path in _layer_files(job, key) if path.exists()]
    tensors = {f"{key}/{name}": own for key, path in layers for name, own in read_tensors(path)[0].items()}
    write_tensors(job.output, tensors, sources=missing, dtype=layers and read_tensor_record(layers[0][1])["dtype"])


def _missing(job: Job) -> list[str]:
    """Sources, by the keys of their tokens."""
    return [key for key, own in job.artifacts.statistics.items() if not job.artifacts.path("statistics", own).exists()]


def _layer_files(job: Job, key: str) -> list[Path]:
    """Finished layers wait there, so that memory does not grow with depth and a kill loses none."""
    return [job.progress / f"{key}-{layer}.safetensors" for layer in job.artifacts.run.model.layout.moe_layers]


def _observe(job: Job, missing: list[str]) -> Iterator[str]:
    """Yields each source when all its layers' files are there."""
    # transformers is slow to import, and joining shards needs none of it.
    from winnow.observe.observer import observe, shard_rows
    from winnow.runtime.compiling import repays_compiling
    from winnow.stages.machine import runner_for

    artifacts, settings, saves = job.artifacts, job.artifacts.settings, job.saves()
    layout, runner = artifacts.run.model.layout, runner_for(job, job.model_folder)
    if not set(missing) <= set(keys := saves.record().get("sources", [])):
        shutil.rmtree(job.progress, ignore_errors=True)
        saves.save_record({"sources": (keys := missing)})
    sources = [Tokens.load(artifacts.path("tokens", key)) for key in keys]
    shares = [own[shard_rows(len(own), *job.shard)] for own in sources]
    repays = repays_compiling(runner.compute.device, sum(own.count for own in shares), layout.depth, layout.width)
    compiles = repays if settings.compile is None else settings.compile
    with progress("observe", sum(map(len, shares)) * runner.depth) as bar:
        for seen in observe(
            runner,
            sources,
            settings.probe_tokens,
            settings.seed,
            bar.update,
            shard=job.shard,
            compiles=compiles,
            saves=saves,
        ):
            path = _layer_files(job, keys[seen.source])[layout.moe_layers.index(seen.layer)]
            write_tensors(path, stored_form(seen.layer, seen.statistics, seen.probe), dtype=runner.compute.dtype_name)
            if seen.layer == layout.moe_layers[-1]:
                yield keys[seen.source]


def _store(job: Job, key: str) -> None:
    layers = [read_tensors(path) for path in _layer_files(job, key)]
    _write(job, key, {name: own for tensors, _ in layers for name, own in tensors.items()}, layers[0][1]["dtype"])


def _join_shards(job: Job, key: str) -> None:
    paths = job.artifacts.shards("observed", job.key)
    shards = [read_tensors(path, f"{key}/") for path in paths]
    if not all(key in record["sources"] for _, record in shards):
        for path in paths:
            path.unlink()
        raise WinnowError("A source's statistics were deleted while its shards waited. Run the same command again.")
    shards = [shard for shard in shards if shard[0]]  # a source may have fewer sequences than there are shards
    tensors: dict[str, Tensor] = {}
    for layer in job.artifacts.run.model.layout.moe_layers:
        statistics, probes = zip(*(parsed_form(own, layer, "", CPU) for own, _ in shards), strict=True)
        tensors |= stored_form(layer, reduce(operator.add, statistics), Probe.join(probes))
    _write(job, key, tensors, shards[0][1]["dtype"])


def _write(job: Job, key: str, tensors: dict[str, Tensor], dtype: str) -> None:
    artifacts = job.artifacts
    count, path = (
        read_tensor_record(artifacts.path("tokens", key))["tokens"],
        artifacts.path("statistics", artifacts.statistics[key]),
    )
    write_tensors(path, tensors, tokens=count, dtype=dtype)
    job.record_checksums(path)
    log.info("Observed %d tokens of %s", count, artifacts.tokens[key].spec.label)
