"""The base class of the stages that load a whole model, or start a server for it, in order to score it."""

import math
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from filelock import FileLock

from winnow.data.template_files import with_template
from winnow.engine.memory import Needs
from winnow.evaluate.inference.parallelism import splitting_gpus
from winnow.evaluate.inference.server_command import is_llama_server, llama_server_command
from winnow.evaluate.inference.server_warnings import server_warnings
from winnow.model.architecture.split import Split, planned_gpus
from winnow.model.checkpoint.headers import CONFIG, read_json
from winnow.run.resolve.devices import shares_devices
from winnow.stages.fetch import FetchWeights
from winnow.stages.machine import compute_for, open_any_model
from winnow.stages.pipeline.artifact import Inputs
from winnow.stages.pipeline.forecast import gigabytes
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.resources import Hardware, Resources, on_device, reading_minutes
from winnow.stages.subjects import SubjectStage, gguf_file, model_folder, model_source, rounds_inputs
from winnow.stages.whole_model import CACHE_ROOM, fits, gpus_to_hold, whole_model_needs
from winnow.store.files import fingerprint, read_record, write_record

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from winnow.engine.compute import Compute
    from winnow.evaluate.inference.load import Stored
    from winnow.evaluate.inference.server import Server

_SERVER_PROCESS_BYTES = 3 * 10**9


@dataclass(frozen=True)
class Scoring(SubjectStage):
    setting_names: ClassVar[tuple[str, ...]] = ("limit", "dtype", "server_command")

    def inputs(self) -> Inputs:
        return {"model": [model_source(self.pipeline, self.subject)]}

    def waits_for(self) -> Inputs:
        return {
            "checks": self.pipeline.early_checks,
            "original": [FetchWeights(self.pipeline)] if self.subject.is_gguf else [],
        }

    @property
    def server_command(self) -> str | None:
        """The command that serves this model, if any. In a run with GGUF files, llama-server serves those alone."""
        command = self.settings.server_command
        is_for_gguf = command and is_llama_server(command) and any(variant.is_gguf for variant in self.run.variants)
        if self.subject.is_gguf:
            return command if is_for_gguf else llama_server_command()
        return None if is_for_gguf else command

    def stored_dtype(self) -> str | None:
        """Return the type that its stored results were computed in, if there are any."""
        raise NotImplementedError

    def gpus(self, hardware: Hardware) -> int:
        """Return how many devices the job gets: those that the model needs, and no more."""
        command = self.server_command
        if hardware.machine.on_cpu or not (command or shares_devices(self.settings.device)):
            return 1
        if self.settings.gpus_per_job:
            return self.settings.gpus_per_job
        if hardware.gpus and self._has_unknown_needs(hardware):
            return hardware.gpus
        return self._usable_gpus(gpus_to_hold(self._least_bytes(hardware), hardware))

    def model_resources(self, hardware: Hardware, passes: float) -> Resources:
        """Return the resources of a job that takes as long as reading the weights `passes` times from disk."""
        gpus = self.gpus(hardware)
        needs = self._needs(hardware, gpus)
        if self.server_command:  # a worker for each GPU, its scheduler and its API server
            needs = replace(needs, host_bytes=(gpus + 2) * _SERVER_PROCESS_BYTES)
        return on_device(hardware, needs, (1 + passes) * reading_minutes(needs.least_device_bytes), gpus)

    def warnings(self, hardware: Hardware) -> list[str]:
        found = self._size_warnings(hardware)
        if command := self.server_command:
            found += server_warnings(command, self.run.model.layout.model_type, os.environ)
            if "{gpus}" in command and (gpus := self.settings.gpus_per_job) and self._usable_gpus(gpus) != gpus:
                found.append(
                    f"gpus_per_job={gpus} does not divide the model's heads or groups of weights, so vLLM refuses "
                    f"it as a tensor-parallel size. Set it to {self._usable_gpus(gpus)}, or unset it."
                )
        return found

    def _size_warnings(self, hardware: Hardware) -> list[str]:
        gpus, needed, note = self.gpus(hardware), self._least_bytes(hardware), ""
        if self._shares_dtype and hardware.machine.itemsize == 2 and self._recorded_dtype() == "float32":
            needed, note = 2 * needed, " in float32, which earlier scoring in this results folder chose"
        available = gpus * hardware.machine.device_bytes
        if fits(needed, hardware, gpus):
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
        if (command := self.server_command) and "{gpus}" not in command and not self.subject.is_gguf:
            return True  # the command may fix a parallel size
        if self.subject.method != "compare":
            return False
        file_bytes = self.subject.model.file_bytes  # not known before the download, and 4-bit weights are decoded
        return not file_bytes or CACHE_ROOM * file_bytes * 2 * hardware.machine.itemsize > hardware.machine.device_bytes

    def _usable_gpus(self, gpus: int) -> int:
        command, layout, variant = self.server_command, self.run.model.layout, self.subject.variant
        if not command or self.subject.method == "compare" or self.subject.is_gguf:
            return gpus
        if variant and variant.is_quantised:
            return splitting_gpus(
                gpus, layout.split.in_format(variant.format, planned_gpus(layout.parameters)), command
            )
        return splitting_gpus(gpus, layout.split, command)

    @property
    def folder(self) -> Path:
        """The folder of the model that is scored."""
        return model_folder(self.pipeline, self.subject)

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        from winnow.data.render import load_tokenizer

        return load_tokenizer(self.folder, self.subject.model.trust_remote_code, self.subject.model.chat_template)

    def open_model(self) -> "Stored":
        return open_any_model(self.folder, self.subject.model.trust_remote_code)

    def compute(self, job: Job, stored: "Stored") -> "Compute":
        dtype = self._comparison_dtype(job) if self._shares_dtype else self.settings.dtype
        return replace(compute_for(self, job, stored, dtype), rounds_inputs=rounds_inputs(self.subject))

    def serving(self, job: Job, stored: "Stored", context_tokens: int = 0) -> AbstractContextManager["Server"]:
        """Start the server. Winnow's command for llama-server is given room for `context_tokens` in each answer."""
        from winnow.evaluate.inference.server import ServerOptions, serving

        settings, trusts_code = self.settings, self.subject.model.trust_remote_code
        command = self.server_command
        if command != settings.server_command:
            command = f"{llama_server_command(context_tokens)} --threads {job.threads}"
        options = ServerOptions(str(command), settings.server_requests, settings.server_timeout, trusts_code)
        weights = gguf_file(self.pipeline, self.subject) if self.subject.is_gguf else self.folder
        if not self.subject.variant:  # a server reads the template from the files, and only a checkpoint's have it
            weights = with_template(weights, self.subject.model.chat_template, job.scratch)
        gpus = self._usable_gpus(max(1, job.gpus))
        if self.subject.method == "compare":  # which was not inspected before its download
            gpus = splitting_gpus(gpus, Split.guessed(stored.shape, read_json(self.folder / CONFIG)), str(command))
        return serving(options, weights, settings.gpus_per_job or gpus, job.log.with_suffix(".server.log"))

    def _comparison_dtype(self, job: Job) -> str:
        """Return what dtype=auto means for the original and all its smaller models.

        It would otherwise depend on each model's size and on each job's host, so the first job records its choice.
        """
        with FileLock(self._dtype_file.with_suffix(".lock")):
            if not self._dtype_file.exists():
                dtype = self._recorded_dtype() or compute_for(self, job, self.run.model.layout, "auto").dtype_name
                write_record(self._dtype_file, {"dtype": dtype})
        return read_record(self._dtype_file)["dtype"]

    @property
    def _shares_dtype(self) -> bool:
        return self.settings.dtype == "auto" and self.subject.method != "compare" and not self.server_command

    @property
    def _dtype_file(self) -> Path:
        return self.pipeline.results / "runs" / f"{fingerprint(self.run.model.weights)}.dtype.json"

    def _recorded_dtype(self) -> str | None:
        """Return the type that an earlier job chose, or that this run's stored scores were computed in."""
        if self._dtype_file.exists():
            return read_record(self._dtype_file)["dtype"]
        scorings = (other for other in self.pipeline.jobs() if isinstance(other, Scoring))
        return next(filter(None, (other.stored_dtype() for other in scorings if other._shares_dtype)), None)

    def _needs(self, hardware: Hardware, gpus: int) -> Needs:
        layout = self.run.model.layout
        if self.subject.method == "compare" and (size_bytes := self.subject.model.file_bytes):
            return Needs(math.ceil(CACHE_ROOM * size_bytes), size_bytes // 4, 0, size_bytes, is_resident=True)
        experts = self.subject.variant.experts if self.subject.variant else layout.experts
        return whole_model_needs(layout, experts, hardware, gpus)

    def _least_bytes(self, hardware: Hardware) -> float:
        """Return the least device memory. A server keeps a quantised model as it is stored; Winnow decodes it."""
        layout, least = self.run.model.layout, self._needs(hardware, 1).least_device_bytes
        if (
            self.server_command
            and (variant := self.subject.variant)
            and variant.is_quantised
            and variant.predicted_bytes
        ):
            experts_removed = (layout.experts - variant.experts) * layout.parts.expert * len(layout.moe_layers)
            return least - (layout.parameters - experts_removed) * hardware.machine.itemsize + variant.predicted_bytes
        if self.server_command and layout.quantisation and self.subject.method != "compare":
            return least * layout.size_bytes / (layout.parameters * hardware.machine.itemsize)
        return least
