"""The base class of the stages that load a whole model, or start a server for it, in order to score it."""

import math
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from filelock import FileLock

from winnow.inference.parallelism import usable_gpus
from winnow.inference.server_warnings import server_warnings
from winnow.pipeline.artifact import Inputs, Stage
from winnow.pipeline.forecast import gigabytes
from winnow.pipeline.graph import Pipeline
from winnow.pipeline.job import Job
from winnow.pipeline.resources import Hardware, Resources, on_device, reading_minutes
from winnow.resolve.run import Subject
from winnow.runtime.memory import Machine, Needs, generation_needs
from winnow.stages.fetch import FetchCompared, FetchWeights
from winnow.stages.machine import compute_for, open_any_model
from winnow.stages.write import WriteCheckpoint
from winnow.storage import fingerprint, read_record, write_record

if TYPE_CHECKING:
    from winnow.inference.load import Stored
    from winnow.inference.server import Server
    from winnow.runtime.compute import Compute

_CACHE_ROOM = 1.2  # a job gets this many times the least that it needs, so that the cache holds many answers
_MOST_FULL = 0.9  # of each device's memory, where a model spreads over several
_NODE_GPUS = 8  # the most that a cluster's node is assumed to have


def model_source(pipeline: Pipeline, subject: Subject) -> Stage:
    """Return the stage whose output stands for a model's weights."""
    if subject.variant:
        return WriteCheckpoint(pipeline, subject.variant)
    return FetchCompared(pipeline, subject.model) if subject.method == "compare" else FetchWeights(pipeline)


@dataclass(frozen=True)
class Scoring(Stage):
    subject: Subject

    setting_names: ClassVar[tuple[str, ...]] = ("limit", "dtype", "server_command")

    @property
    def label(self) -> str:
        return self.subject.stem

    @property
    def title(self) -> str:
        return self.subject.label

    def inputs(self) -> Inputs:
        return {"model": [model_source(self.pipeline, self.subject)]}

    def waits_for(self) -> Inputs:
        return {"checks": self.pipeline.early_checks}

    def stored_dtype(self) -> str | None:
        """Return the type that its stored results were computed in, if there are any."""
        raise NotImplementedError

    def gpus(self, hardware: Hardware) -> int:
        """Return how many devices the job gets: those that the model needs, and no more."""
        if self.settings.gpus_per_job:
            return self.settings.gpus_per_job
        if hardware.gpus and self.subject.method == "compare" and self.subject.model.file_bytes is None:
            return hardware.gpus  # its size is not known before it is downloaded
        needed = math.ceil(_CACHE_ROOM * self._least_bytes(hardware) / hardware.machine.device_bytes)
        gpus = min(1 << (needed - 1).bit_length(), hardware.gpus or _NODE_GPUS)  # powers of two divide most heads
        shape = self.run.model.layout.shape
        is_split_by_heads = self.settings.server_command and self.subject.method != "compare"
        return usable_gpus(gpus, shape.heads, shape.kv_heads) if is_split_by_heads else gpus

    def model_resources(self, hardware: Hardware, passes: float) -> Resources:
        """Return the resources of a job that takes as long as reading the weights `passes` times from disk."""
        gpus = 1 if hardware.machine.on_cpu else self.gpus(hardware)
        needs = self._needs(hardware, gpus)
        return on_device(hardware, needs, (1 + passes) * reading_minutes(needs.least_device_bytes), gpus)

    def warnings(self, hardware: Hardware) -> list[str]:
        command, model_type = self.settings.server_command, self.run.model.layout.model_type
        found = server_warnings(command, model_type, os.environ) if command else []
        gpus = 1 if hardware.machine.on_cpu else self.gpus(hardware)
        available = gpus * hardware.machine.device_bytes
        if (needed := self._least_bytes(hardware)) <= available * (_MOST_FULL if gpus > 1 else 1):
            return found
        where = "the CPU" if hardware.machine.on_cpu else f"{gpus} GPU(s)"
        remedy = {
            "baseline": "Set baseline=false to score only the smaller models",
            "compare": "Leave it out of `compare`",
        }.get(self.subject.method, "Raise the ratio, or set benchmarks=[] to measure fidelity alone")
        name = "The original" if self.subject.method == "baseline" else self.subject.label
        return [
            *found,
            f"{name} can't be scored here: it needs {gigabytes(needed)} GB, and {where} give {gigabytes(available)} GB"
            f"{'' if hardware.is_measured else ' by assumption'}. {remedy}; or use more or larger GPUs (gpus_per_job, "
            "max_memory_gb, profiles/slurm). Checkpoints and fidelity are not affected.",
        ]

    @property
    def folder(self) -> Path:
        """The folder of the model that is scored."""
        if self.subject.variant:
            return WriteCheckpoint(self.pipeline, self.subject.variant).location
        return self.subject.model.folder()

    def open_model(self) -> "Stored":
        return open_any_model(self.folder, self.subject.model.trust_remote_code)

    def compute(self, job: Job, stored: "Stored") -> "Compute":
        is_chosen = self.settings.dtype != "auto" or self.subject.method == "compare"
        return compute_for(self, job, stored, self.settings.dtype if is_chosen else self._comparison_dtype(job))

    def serving(self, job: Job, stored: "Stored") -> AbstractContextManager["Server"]:
        from winnow.inference.server import ServerOptions, serving

        settings, trusts_code = self.settings, self.subject.model.trust_remote_code
        options = ServerOptions(
            str(settings.server_command), settings.server_requests, settings.server_timeout, trusts_code
        )
        gpus = settings.gpus_per_job or usable_gpus(job.gpus, stored.shape.heads, stored.shape.kv_heads)
        return serving(options, self.folder, gpus, job.log.with_suffix(".server.log"))

    def _comparison_dtype(self, job: Job) -> str:
        """Return what dtype=auto means for the original and all its smaller models.

        It would otherwise depend on each model's size and on each job's host, so the first job records its choice.
        """
        pin = self.pipeline.results / "runs" / f"{fingerprint(self.run.model.weights)}.dtype.json"
        with FileLock(pin.with_suffix(".lock")):
            if not pin.exists():
                scorings = (other for other in self.pipeline.jobs() if isinstance(other, Scoring))
                used = (other.stored_dtype() for other in scorings if other.subject.method != "compare")
                dtype = next(filter(None, used), None)
                write_record(pin, {"dtype": dtype or compute_for(self, job, self.run.model.layout, "auto").dtype_name})
        return read_record(pin)["dtype"]

    def _needs(self, hardware: Hardware, gpus: int) -> Needs:
        layout, machine = self.run.model.layout, hardware.machine
        together = Machine(gpus * machine.device_bytes, machine.host_bytes, machine.itemsize, machine.on_cpu)
        if self.subject.method == "compare" and (size_bytes := self.subject.model.file_bytes):
            return Needs(math.ceil(_CACHE_ROOM * size_bytes), size_bytes // 4, 0, size_bytes, is_resident=True)
        experts = self.subject.variant.experts if self.subject.variant else layout.experts
        return generation_needs(layout, together, experts=experts)

    def _least_bytes(self, hardware: Hardware) -> float:
        """Return the least device memory. A server keeps a quantised model as it is stored; Winnow decodes it."""
        layout, least = self.run.model.layout, self._needs(hardware, 1).least_device_bytes
        if self.settings.server_command and layout.quantisation and self.subject.method != "compare":
            return least * layout.size_bytes / (layout.parameters * hardware.machine.itemsize)
        return least
