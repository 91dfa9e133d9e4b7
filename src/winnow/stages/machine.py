"""This host's share in a job that runs tensors."""

from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from winnow.architecture.layout import Layout
from winnow.formats.weights import Weights
from winnow.inference.load import Stored, open_model
from winnow.inference.server import Server, serving
from winnow.pipeline.job import Job
from winnow.runtime.compute import Compute, choose_compute
from winnow.runtime.devices import float64_device
from winnow.runtime.host_memory import reuse_freed_memory
from winnow.runtime.runner import LayerRunner


def compute_for(job: Job, model: Layout | Stored, dtype: str | None = None) -> Compute:
    settings = job.artifacts.settings
    torch.set_num_threads(job.threads)
    reuse_freed_memory()
    return choose_compute(
        model.dtype,
        model.parameters,
        dtype or settings.dtype,
        settings.device,
        settings.batch_tokens,
        settings.max_memory_gb,
    )


def server_for(job: Job, folder: Path) -> AbstractContextManager[Server]:
    settings = job.artifacts.settings
    return serving(settings, folder, settings.gpus_per_job or job.gpus or 1, job.log.with_suffix(".server.log"))


def stored_for(job: Job, folder: Path) -> Stored:
    _log_transformers()
    return open_model(folder, job.artifacts.settings.trust_remote_code)


def weights_for(job: Job, folder: Path) -> Weights:
    _log_transformers()
    return Weights(folder, job.artifacts.settings.trust_remote_code)


def runner_for(job: Job, folder: Path, dtype: str | None = None, needs_float64: bool = False) -> LayerRunner:
    weights = weights_for(job, folder)
    compute = compute_for(job, weights.layout, dtype)
    if needs_float64:
        compute = replace(compute, device=float64_device(compute.device))
    return LayerRunner(weights, compute, job.scratch, job.artifacts.settings.seq_len)


def _log_transformers() -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()  # to the job's log
