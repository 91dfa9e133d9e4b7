"""observe: statistics and a probe for each source that has none yet."""

import logging
from collections import defaultdict

from winnow.data.tokens import Tokens
from winnow.models.compiling import repays_compiling
from winnow.models.shelf import Held, Shelf
from winnow.observe.observer import observe
from winnow.observe.store import stored_form
from winnow.pipeline.job import Job
from winnow.progress import progress
from winnow.stages.machine import runner_for
from winnow.storage import write_record
from winnow.tensor_files import write_tensors

log = logging.getLogger(__name__)


def observe_sources(job: Job) -> None:
    """Snakemake deletes a job's declared output before it runs, so that is only a manifest of the store."""
    artifacts = job.artifacts
    missing = []
    for tokens_key, key in artifacts.statistics.items():
        if artifacts.path("statistics", key).exists():
            log.info("%s is already observed", artifacts.tokens[tokens_key].spec.label)
        else:
            missing.append(tokens_key)
    if missing:
        _observe(job, missing)
    write_record(job.output, {"statistics": list(artifacts.statistics.values())})


def _observe(job: Job, keys: list[str]) -> None:
    artifacts, settings = job.artifacts, job.artifacts.settings
    runner = runner_for(job, job.model_folder)
    sources = [Tokens.load(artifacts.path("tokens", key)) for key in keys]
    work = sum(own.count for own in sources), runner.depth, runner.weights.architecture.text_config.hidden_size
    compiles = repays_compiling(runner.compute.device, *work) if settings.compile is None else settings.compile
    on_disk = Shelf(0, job.scratch)  # finished layers wait there, so that memory does not grow with depth
    finished: dict[int, dict[str, Held]] = defaultdict(dict)
    with progress("observe", sum(map(len, sources)) * runner.depth) as bar:
        for seen in observe(runner, sources, settings.probe_tokens, settings.seed, bar.update, compiles=compiles):
            for name, tensor in stored_form(seen.layer, seen.statistics, seen.probe).items():
                finished[seen.source][name] = on_disk.put(tensor)
            if seen.layer == runner.weights.architecture.moe_layers[-1]:
                key, count = keys[seen.source], sources[seen.source].count
                path = artifacts.path("statistics", artifacts.statistics[key])
                write_tensors(path, finished.pop(seen.source), tokens=count, dtype=runner.compute.dtype_name)
                log.info("Observed %d tokens of %s", count, artifacts.tokens[key].spec.label)
