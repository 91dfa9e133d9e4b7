"""Set up this host for a stage that computes with tensors. Each function imports torch when it is called."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from winnow.model.architecture.layout import Layout
from winnow.stages.pipeline.artifact import Stage
from winnow.stages.pipeline.job import Job

if TYPE_CHECKING:
    from winnow.engine.compute import Compute
    from winnow.engine.runner import LayerRunner
    from winnow.evaluate.inference.load import Stored
    from winnow.model.checkpoint.weights import Weights


def compute_for(stage: Stage, job: Job, model: "Layout | Stored", dtype: str) -> "Compute":
    """Choose the device, the type and the memory limits."""
    import torch

    from winnow.engine.compute import choose_compute
    from winnow.engine.host_memory import reuse_freed_memory

    torch.set_num_threads(job.threads)
    reuse_freed_memory()
    limits = stage.setting_values("device", "batch_tokens", "max_memory_gb", "max_host_memory_gb")
    return choose_compute(model.dtype, model.parameters, dtype, **limits, host_jobs=stage.jobs_at_once(job.gpus))


def device_name(compute: "Compute") -> str:
    import torch

    from winnow.report.provenance import processor_name

    if compute.device.type in ("cuda", "xpu"):
        return torch.get_device_module(compute.device).get_device_name(compute.device)
    return processor_name() if compute.device.type == "cpu" else compute.device.type


def open_weights(folder: Path, trust_remote_code: bool) -> "Weights":
    """Open a model that Winnow can compress, to read its tensors."""
    from winnow.model.checkpoint.weights import Weights

    _log_transformers()
    return Weights(folder, trust_remote_code)


def open_any_model(folder: Path, trust_remote_code: bool) -> "Stored":
    """Open any model that transformers knows, to load it whole."""
    from winnow.evaluate.inference.load import open_model

    _log_transformers()
    return open_model(folder, trust_remote_code)


def runner_for(
    stage: Stage,
    job: Job,
    dtype: str,
    folder: Path | None = None,
    needs_float64: bool = False,
    rounds_inputs: bool = False,
) -> "LayerRunner":
    """Return a layer runner for the original, or for the checkpoint in `folder`. The stage must declare `seq_len`."""
    from winnow.engine.devices import float64_device
    from winnow.engine.runner import LayerRunner

    weights = open_weights(folder or stage.run.model.folder(), stage.run.model.trust_remote_code)
    compute = replace(compute_for(stage, job, weights.layout, dtype), rounds_inputs=rounds_inputs)
    if needs_float64:
        compute = replace(compute, device=float64_device(compute.device))
    return LayerRunner(weights, compute, job.scratch, stage.settings.seq_len)


def _log_transformers() -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()  # to the job's log
