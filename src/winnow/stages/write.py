"""The write stage writes and verifies a smaller checkpoint. The stages that quantise one build on it."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from winnow.prune.memory import writing_needs
from winnow.report.card import write_card
from winnow.stages.base.job import Job, open_weights
from winnow.stages.base.resources import Hardware, Resources, reading_minutes
from winnow.stages.base.stage import Inputs
from winnow.stages.base.subject import ModelSource
from winnow.stages.base.variant import Step, VariantStage
from winnow.store.checksums import RECORD
from winnow.store.files import read_record

if TYPE_CHECKING:
    from winnow.model.checkpoint.weights import Weights

_KERNEL_MULTIPLE = 4  # some of vLLM's kernels on B200 need an expert count that this divides


@dataclass(frozen=True, eq=False)
class Checkpoint(VariantStage, ModelSource):
    """What the stages that write a checkpoint have in common."""

    recipe: dict[str, Any] = field(compare=False, kw_only=True)  # the entries of winnow.json on the model and the data

    output = "checkpoints/{key}/winnow.json"

    def _write_card(self, draft: Path) -> None:
        write_card(draft, self.original.folder(), self.layout)


@dataclass(frozen=True, eq=False)
class WriteCheckpoint(Checkpoint):
    """Applies a variant's steps to the original's files."""

    steps: list[Step]
    is_for_vllm: bool = field(compare=False)  # or a format that is made from it

    name = "write_checkpoint"
    tag = "write"

    @property
    def weights_key(self) -> str:
        return self.steps[-1].key

    @property
    def is_reproducible(self) -> bool:
        return all(step.exists() for step in self.steps)

    def decided_by(self) -> list[object]:
        return [self.weights_key, self.original.companions]

    def stored_bytes(self) -> float:
        return writing_needs(self.layout, experts=self.variant.experts).output_bytes

    def resources(self, hardware: Hardware) -> Resources:
        return Resources(writing_needs(self.layout).host_bytes, minutes=2 * reading_minutes(self.layout.size_bytes))

    def warnings(self, hardware: Hardware) -> list[str]:
        if self.variant.experts % _KERNEL_MULTIPLE == 0 or not self.is_for_vllm:
            return []
        return [
            f"ratio={self.variant.ratio} keeps {self.variant.experts} experts, and some of vLLM's kernels on B200 GPUs "
            f"need a count that {_KERNEL_MULTIPLE} divides. To serve it there, set multiple_of={_KERNEL_MULTIPLE}."
        ]

    def make(self, job: Job) -> None:
        from winnow.prune.checkpoint.write import write_checkpoint

        experts, draft = self.steps[-1].experts(open_weights(self.original)), job.progress / "checkpoint"
        write_checkpoint(experts, self.location, self._record(), draft, self.original.chat_template, self._write_card)

    def open_unwritten(self, folder: Path) -> "Weights":
        """Return the weights that its job would write, and put its other files in the folder."""
        from winnow.prune.checkpoint.write import open_unwritten

        experts = self.steps[-1].experts(open_weights(self.original))
        weights = open_unwritten(experts, folder, self._record(), self.original.chat_template)
        self._write_card(folder)  # llama.cpp's converter reads it
        return weights

    def _record(self) -> dict[str, Any]:
        from winnow.prune.checkpoint.write import library_versions

        record = copy.deepcopy(self.recipe) | {"versions": library_versions()}
        for step in self.steps:
            record["settings"] |= step.recorded_settings() | {"method": self.variant.method}
            record |= step.recorded_results()
        return record


@dataclass(frozen=True, eq=False)
class ReadsUnquantised(VariantStage):
    """A stage that reads a variant's weights in the original's format."""

    checkpoint: WriteCheckpoint | None  # with no experts removed there is none, and it reads the original

    @property
    def unquantised_folder(self) -> Path:
        return (self.checkpoint or self.weights).folder


@dataclass(frozen=True, eq=False)
class QuantisedCheckpoint(ReadsUnquantised, Checkpoint):
    """A stage that writes a variant in another format than the original's."""

    def stored_bytes(self) -> float:
        return self.variant.predicted_bytes

    def recorded_settings(self) -> dict[str, Any]:
        """Return the settings beyond the format that its recipe needs."""
        return {}

    def _unquantised_record(self, job: Job) -> Path:
        """Return the winnow.json of `checkpoint`."""
        return self.unquantised_folder / RECORD

    def _describe(self, job: Job, draft: Path, quantisation: dict[str, Any]) -> None:
        """Write winnow.json and the card. `quantisation` says how, and holds `size_bytes`."""
        from winnow.prune.checkpoint.write import library_versions, write_description

        if self.checkpoint:
            record = read_record(self._unquantised_record(job))
        else:
            layers = {str(layer): {"keep": list(range(self.variant.experts))} for layer in self.layout.moe_layers}
            record = copy.deepcopy(self.recipe) | {"parameters": self.layout.parameters}
            record["plan"] = {"experts": self.variant.experts, "layers": layers}
            record["settings"] |= {"method": self.variant.method, "ratio": 0.0}
        record["settings"] |= {"format": self.variant.format} | self.recorded_settings()
        record |= {"versions": library_versions(), "size_bytes": quantisation["size_bytes"]}
        write_description(draft, self.original.folder(), record | {"quantisation": quantisation})
        self._write_card(draft)


@dataclass(frozen=True, eq=False)
class RoundedCheckpoint(QuantisedCheckpoint):
    """A stage that rounds with Winnow's own code. It applies the steps as it reads, so `checkpoint` is not written."""

    def inputs(self) -> Inputs:
        others = {name: found for name, found in super().inputs().items() if name != "checkpoint"}
        return others | ({"steps": self.checkpoint.steps} if self.checkpoint else {})

    def warnings(self, hardware: Hardware) -> list[str]:
        return self.checkpoint.warnings(hardware) if self.checkpoint else []

    def _unquantised_record(self, job: Job) -> Path:
        return job.scratch / "unquantised" / RECORD

    def _open_unquantised(self, job: Job) -> "Weights":
        if self.checkpoint:
            return self.checkpoint.open_unwritten(self._unquantised_record(job).parent)
        return open_weights(self.original)
