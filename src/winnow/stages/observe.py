"""observe: statistics and a probe for each source that has none yet."""

import logging

from winnow.data.tokens import Tokens
from winnow.observe.observer import observe
from winnow.observe.store import write_observation
from winnow.pipeline.job import Job
from winnow.progress import progress
from winnow.stages.machine import runner_for
from winnow.storage import write_record

log = logging.getLogger(__name__)


def observe_sources(job: Job) -> None:
    """Snakemake deletes a job's declared output before it runs, so that is only a manifest of the store."""
    artifacts, settings = job.artifacts, job.artifacts.settings
    runner = None
    for tokens_key, key in artifacts.statistics.items():
        label, path = artifacts.tokens[tokens_key].spec.label, artifacts.path("statistics", key)
        if path.exists():
            log.info("%s is already observed", label)
            continue
        runner = runner or runner_for(job, job.model_folder)
        tokens = Tokens.load(artifacts.path("tokens", tokens_key))
        with progress(f"observe {label}", len(tokens) * runner.depth) as bar:
            layers = observe(runner, tokens, settings.probe_tokens, settings.seed, bar.update)
        write_observation(path, layers, tokens=tokens.count, dtype=runner.compute.dtype_name)
        log.info("Observed %d tokens of %s", tokens.count, label)
    write_record(job.output, {"statistics": list(artifacts.statistics.values())})
