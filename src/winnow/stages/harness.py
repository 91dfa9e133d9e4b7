"""harness: one model's scores on those of lm_eval_tasks that it has none for yet."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from winnow.pipeline.job import Job
from winnow.pipeline.subjects import Subject
from winnow.resolve.harness_files import harness_folder
from winnow.storage import write_record

log = logging.getLogger(__name__)


def fetch_harness_data(job: Job) -> None:
    """Loading a task checks its definition, and puts its rows in the `datasets` cache."""
    catalog = _catalog(job)
    names = job.artifacts.settings.lm_eval_tasks
    write_record(job.output, {"tasks": {name: sorted(catalog.load(name)["tasks"]) for name in names}})


def run_harness(job: Job) -> None:
    """The declared output is only a manifest, so that each task's scores outlive a failure."""
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"  # a node may have no network to wait for
    from winnow.evaluate.harness.scores import run_task

    artifacts = job.artifacts
    harness = artifacts.harness(job.key)
    paths = {name: artifacts.path("harness", key) for name, key in harness.scores.items()}
    if missing := [name for name, path in paths.items() if not path.exists()]:
        catalog = _catalog(job)
        with _model(job, harness.subject) as (model, settings):
            for name in missing:
                record = run_task(model, catalog, name, artifacts.settings.limit)
                write_record(paths[name], record | {"settings": settings})
                job.record_checksums(paths[name])
                log.info("Scored %s", name)
    write_record(job.output, {"scores": harness.scores})


def _catalog(job: Job) -> Any:
    import datasets  # it reads the offline switch when it is imported

    from winnow.evaluate.harness.tasks import Catalog

    datasets.disable_progress_bars()
    return Catalog(job.artifacts.settings.lm_eval_tasks, harness_folder(job.artifacts.settings))


@contextmanager
def _model(job: Job, subject: Subject) -> Iterator[tuple[Any, dict[str, Any]]]:
    """With the settings to store beside its scores."""
    from winnow.data.render import load_tokenizer  # torch is slow to import, and fetching needs none
    from winnow.evaluate.harness.models import LoadedModel, ServedModel
    from winnow.stages.machine import compute_for, server_for, stored_for

    settings, folder = job.artifacts.settings, job.folder(subject)
    stored = stored_for(job, folder)
    if settings.server_command:
        with server_for(job, folder) as server:
            yield (
                ServedModel(server, folder, settings, stored.context_length),
                {"server_command": settings.server_command},
            )
    else:
        compute = stored.with_batch(compute_for(job, stored), with_logits=True)
        tokenizer = load_tokenizer(folder, settings.trust_remote_code)
        yield LoadedModel(stored.load(compute), tokenizer, compute.batch_tokens), {"dtype": compute.dtype_name}
