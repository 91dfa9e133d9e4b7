"""The base class of the stages that load a whole model, or start a server for it, in order to score it."""

import math
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from winnow.data.chat.template_files import with_template
from winnow.engine.budget import Needs
from winnow.evaluate.servers.command import (
    is_llama_server,
    llama_server_command,
    server_warnings,
    splitting_gpus,
)
from winnow.model.architecture.split import Split, planned_gpus
from winnow.model.checkpoint.headers import CONFIG, read_json
from winnow.model.resolved import Original
from winnow.quantise.formats import MLX
from winnow.stages.base.job import Job, open_whole
from winnow.stages.base.resources import CACHE_ROOM, Hardware, Resources, gigabytes, on_device, reading_minutes
from winnow.stages.base.subject import SubjectStage
from winnow.store.files import fingerprint, read_record, write_record

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from winnow.engine.compute import Compute
    from winnow.evaluate.inference.load import Stored
    from winnow.evaluate.servers.client import Server

_SERVER_PROCESS_BYTES = 3 * 10**9


@dataclass(frozen=True, eq=False)
class Scoring(SubjectStage):
    original: Original
    limit: int | None
    dtype: str
    server_command: str | None
    has_gguf_models: bool = field(compare=False)  # its run. Then a command for llama-server serves those alone.

    @property
    def command(self) -> str | None:
        """The command that serves this model, if any."""
        command = self.server_command
        is_for_gguf = command and is_llama_server(command) and self.has_gguf_models
        if self.subject.is_gguf:
            return command if is_for_gguf else llama_server_command()
        # No other server loads an MLX checkpoint.
        is_mlx = self.subject.stored_as.container is MLX or self.subject.model.is_mlx
        is_unserved = is_mlx and "mlx_lm" not in (command or "")
        return None if is_for_gguf or is_unserved else command

    @property
    def rounding(self) -> dict[str, bool]:
        """What its key says of the rounding of inputs, which a server does by itself."""
        return {"rounds inputs": self.subject.rounds_inputs and not self.command}

    @property
    def shares_dtype(self) -> bool:
        """Whether it computes in the type that the first such job chose for the original and all its smaller models.

        dtype=auto would otherwise depend on each model's size and on each job's host.
        """
        return self.dtype == "auto" and self.subject.method != "compare" and not self.command

    @property
    def dtype_file(self) -> Path:
        return self.host.results / "runs" / f"{fingerprint(self.original.weights)}.dtype.json"

    def gpus(self, hardware: Hardware) -> int:
        """Return how many devices the job gets: those that the model needs, and no more."""
        if hardware.machine.on_cpu or not (self.command or self.host.shares_devices):
            return 1
        if self.host.gpus_per_job:
            return self.host.gpus_per_job
        if hardware.gpus and self._has_unknown_needs(hardware):
            return hardware.gpus
        return self._usable_gpus(hardware.gpus_to_hold(self._least_bytes(hardware)))

    def model_resources(self, hardware: Hardware, passes: float) -> Resources:
        """Return the resources of a job that takes as long as reading the weights `passes` times from disk."""
        gpus = self.gpus(hardware)
        needs = self._needs(hardware, gpus)
        if self.subject.is_gguf:  # one process, with caches for a few answers
            device_bytes = min(needs.device_bytes, math.ceil(CACHE_ROOM * self._least_bytes(hardware)))
            needs = replace(needs, device_bytes=device_bytes, host_bytes=_SERVER_PROCESS_BYTES)
        elif self.command:  # a worker for each GPU, its scheduler and its API server
            needs = replace(needs, host_bytes=(gpus + 2) * _SERVER_PROCESS_BYTES)
        minutes = (1 + hardware.slowdown * passes) * reading_minutes(self._least_bytes(hardware))
        return on_device(hardware, needs, minutes, gpus)

    def warnings(self, hardware: Hardware) -> list[str]:
        found = self._size_warnings(hardware)
        if command := self.command:
            found += server_warnings(command, self.original.layout.model_type, os.environ)
            if "{gpus}" in command and (gpus := self.host.gpus_per_job) and self._usable_gpus(gpus) != gpus:
                found.append(
                    f"gpus_per_job={gpus} does not divide the model's heads or groups of weights, so vLLM refuses "
                    f"it as a tensor-parallel size. Set it to {self._usable_gpus(gpus)}, or unset it."
                )
        return found

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        from winnow.data.chat.render import load_tokenizer

        return load_tokenizer(self.model.folder, self.subject.model.trust_remote_code, self.subject.model.chat_template)

    def open_model(self) -> "Stored":
        return open_whole(self.subject.model, self.model.folder)

    def compute(self, job: Job, stored: "Stored") -> "Compute":
        dtype = self.dtype
        if self.shares_dtype:
            with FileLock(self.dtype_file.with_suffix(".lock")):
                if not (dtype := self._recorded_dtype()):
                    dtype = job.compute(self.original.layout, "auto").dtype_name
                    write_record(self.dtype_file, {"dtype": dtype})
        return replace(job.compute(stored, dtype), rounds_inputs=self.subject.rounds_inputs)

    def serving(self, job: Job, stored: "Stored", context_tokens: int = 0) -> AbstractContextManager["Server"]:
        """Start the server. Winnow's command for llama-server is given room for `context_tokens` in each answer."""
        from winnow.evaluate.servers.client import ServerOptions, serving

        host, model, command, weights = self.host, self.subject.model, str(self.command), self.model.served_path
        if command != self.server_command:
            command = f"{llama_server_command(context_tokens)} --threads {job.threads}"
        options = ServerOptions(command, host.server_requests, host.server_timeout, model.trust_remote_code)
        if not self.subject.variant and not self.subject.is_gguf:  # only a checkpoint's files have the template
            weights = with_template(weights, model.chat_template, job.scratch)
        gpus = self._usable_gpus(max(1, job.gpus))
        if self.subject.method == "compare" and not self.subject.is_gguf:  # it was not inspected before its download
            gpus = splitting_gpus(gpus, Split.guessed(stored.shape, read_json(self.model.folder / CONFIG)), command)
        return serving(options, weights, host.gpus_per_job or gpus, job.server_log)

    def _recorded_dtype(self) -> str:
        return read_record(self.dtype_file)["dtype"] if self.dtype_file.exists() else ""

    def _size_warnings(self, hardware: Hardware) -> list[str]:
        gpus, needed, note = self.gpus(hardware), self._least_bytes(hardware), ""
        if self.shares_dtype and hardware.machine.itemsize == 2 and self._recorded_dtype() == "float32":
            needed, note = 2 * needed, " in float32, which earlier scoring in this results folder chose"
        available = gpus * hardware.machine.device_bytes
        if hardware.holds(needed, gpus):
            return []
        where = "the CPU gives" if hardware.machine.on_cpu else f"{gpus} GPU(s) give"
        remedy = {
            "baseline": "Set baseline=false to score only the smaller models",
            "compare": "Leave it out of `compare`",
        }.get(self.subject.method, "Raise the ratio, or set benchmarks=[] to measure fidelity alone")
        name = "The original" if self.subject.method == "baseline" else self.subject.label
        return [
            f"{name} can't be scored here: it needs {gigabytes(needed)} GB{note}, and {where} {gigabytes(available)} GB"
            f"{'' if hardware.is_measured else ' by assumption'}. {remedy}; or use more or larger GPUs (gpus_per_job, "
            "max_memory_gb, profiles/slurm). Checkpoints and fidelity are not affected.",
        ]

    def _has_unknown_needs(self, hardware: Hardware) -> bool:
        """Return whether the job may need more devices than the estimate says."""
        if self.command and "{gpus}" not in self.command and self.subject.in_engine:
            return True  # the command may fix a parallel size
        if self.subject.method != "compare" or self.subject.is_gguf:
            return False
        file_bytes = self.subject.model.file_bytes  # not known before the download, and 4-bit weights are decoded
        return not file_bytes or CACHE_ROOM * file_bytes * 2 * hardware.machine.itemsize > hardware.machine.device_bytes

    def _usable_gpus(self, gpus: int) -> int:
        if not self.command or self.subject.method == "compare" or not self.subject.in_engine:
            return gpus
        layout = self.original.layout
        split = self.subject.stored_as.split(layout.split, planned_gpus(layout.parameters))
        return splitting_gpus(gpus, split, self.command)

    def _needs(self, hardware: Hardware, gpus: int) -> Needs:
        layout = self.original.layout
        if self.subject.method == "compare" and (size_bytes := self.subject.model.file_bytes):
            return Needs(math.ceil(CACHE_ROOM * size_bytes), size_bytes // 4, 0, size_bytes, is_resident=True)
        return hardware.whole_model_needs(layout, (self.subject.variant or layout).experts, gpus)

    def _least_bytes(self, hardware: Hardware) -> float:
        """Return the least device memory. A server keeps a quantised model as it is stored; Winnow decodes it."""
        layout, variant, itemsize = self.original.layout, self.subject.variant, hardware.machine.itemsize
        least = self._needs(hardware, 1).least_device_bytes
        if self.command and variant and variant.is_quantised and variant.predicted_bytes:
            removed = (layout.experts - variant.experts) * layout.parts.expert * len(layout.moe_layers)
            return least - (layout.parameters - removed) * itemsize + variant.predicted_bytes
        if self.command and layout.quantisation and self.subject.method != "compare":
            return least * layout.size_bytes / (layout.parameters * itemsize)
        return least
