"""What a stage is given for one attempt at its output, and how that sets up its device. torch is imported late."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from winnow.model.architecture.layout import Layout
from winnow.model.resolved import Model
from winnow.stages.base.host import Host
from winnow.store.saves import Saves

if TYPE_CHECKING:
    from winnow.engine.compute import Compute
    from winnow.engine.runner import LayerRunner
    from winnow.evaluate.inference.load import Stored
    from winnow.model.checkpoint.weights import Weights


@dataclass(frozen=True)
class Job:
    host: Host
    stage: str
    key: str
    threads: int = 1
    gpus: int = 0
    host_jobs: int = 1  # of its stage, which share the host's memory

    @property
    def scratch(self) -> Path:
        """The folder for what does not fit in memory. It is removed when the job ends."""
        return self.host.results / "scratch" / f"{self.stage}-{self.key}"

    @property
    def progress(self) -> Path:
        """The folder that outlives a failure or a kill. It is removed when the job succeeds."""
        return self.host.results / "progress" / f"{self.stage}-{self.key}"

    @property
    def log(self) -> Path:
        return self.host.results / "logs" / self.stage / f"{self.key}.log"

    @property
    def server_log(self) -> Path:
        return self.log.with_suffix(".server.log")

    def saves(self) -> Saves:
        return Saves(self.progress, self.host.save_seconds)

    def compute(self, model: "Layout | Stored", dtype: str) -> "Compute":
        """Choose the device, the type and the memory limits."""
        import torch

        from winnow.engine.compute import choose_compute
        from winnow.engine.devices import reuse_freed_memory

        torch.set_num_threads(self.threads)
        reuse_freed_memory()
        names = ("device", "batch_tokens", "max_memory_gb", "max_host_memory_gb")
        limits = {name: getattr(self.host, name) for name in names}
        return choose_compute(model.dtype, model.parameters, dtype, **limits, host_jobs=self.host_jobs)

    def runner(
        self, weights: "Weights", dtype: str, seq_len: int, needs_float64: bool = False, rounds_inputs: bool = False
    ) -> "LayerRunner":
        from winnow.engine.devices import float64_device
        from winnow.engine.runner import LayerRunner

        compute = replace(self.compute(weights.layout, dtype), rounds_inputs=rounds_inputs)
        if needs_float64:
            compute = replace(compute, device=float64_device(compute.device))
        return LayerRunner(weights, compute, self.scratch, seq_len)


def open_weights(model: Model, folder: Path | None = None) -> "Weights":
    """Open a model that Winnow can compress, or the checkpoint of it in `folder`, to read its tensors."""
    from winnow.model.checkpoint.weights import Weights

    _log_transformers()
    return Weights(folder or model.folder(), model.trust_remote_code)


def open_whole(model: Model, folder: Path | None = None) -> "Stored":
    """Open any model that transformers knows, or the checkpoint of it in `folder`, to load it whole."""
    from winnow.evaluate.inference.load import open_model

    _log_transformers()
    return open_model(folder or model.folder(), model.trust_remote_code)


def _log_transformers() -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()  # to the job's log
