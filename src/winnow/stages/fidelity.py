"""The fidelity stages measure how far each smaller model's predictions are from the original's on held-out text."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from winnow.pipeline.artifact import Inputs, Stage
from winnow.pipeline.graph import Pipeline
from winnow.pipeline.job import Job
from winnow.pipeline.resources import Hardware, Resources, forward_minutes, on_device
from winnow.runtime.memory import Needs, fidelity_needs
from winnow.stages.fetch import FetchWeights
from winnow.stages.machine import runner_for
from winnow.stages.sample import SampleHeldout
from winnow.stages.step import VariantStage
from winnow.stages.write import WriteCheckpoint
from winnow.storage import write_record

if TYPE_CHECKING:
    from winnow.data.tokens import Tokens


@dataclass(frozen=True)
class FidelityReference(Stage):
    """Stores the original's final hidden states, so that it runs once for all smaller models."""

    name = "fidelity_reference"
    output = "fidelity/{key}.safetensors"
    setting_names = ("dtype", "seq_len")

    @property
    def label(self) -> str:
        return self.run.original.stem

    @property
    def title(self) -> str:
        return self.run.original.label

    def inputs(self) -> Inputs:
        return {"weights": [FetchWeights(self.pipeline)], "heldout": SampleHeldout.wanted(self.pipeline)}

    def stored_bytes(self) -> float:
        return self._needs(self.pipeline.hardware()).output_bytes

    def resources(self, hardware: Hardware) -> Resources:
        return on_device(hardware, self._needs(hardware), forward_minutes(self.run.model.layout, self._tokens))

    def make(self, job: Job) -> None:
        from winnow.evaluate.fidelity import final_states
        from winnow.tensors.files import write_tensors

        runner = runner_for(self, job, self.settings.dtype)
        states = final_states(runner, _heldout_tokens(self.pipeline), f"fidelity {self.title}")
        write_tensors(self.path, states, dtype=runner.compute.dtype_name)

    @property
    def _tokens(self) -> int:
        return sum(sample.most_tokens for sample in SampleHeldout.wanted(self.pipeline))

    def _needs(self, hardware: Hardware) -> Needs:
        layout = self.run.model.layout
        return fidelity_needs(layout, hardware.machine, tokens=self._tokens, seq_len=self.settings.seq_len)


@dataclass(frozen=True)
class Fidelity(VariantStage):
    """Measures one checkpoint's KL divergence and top-1 agreement, per held-out source."""

    name = "fidelity"
    output = "fidelity/{key}.json"
    setting_names = ("seq_len",)

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        return [cls(pipeline, variant) for variant in pipeline.run.variants if pipeline.run.heldout]

    def inputs(self) -> Inputs:
        return {
            "checkpoint": [WriteCheckpoint(self.pipeline, self.variant)],
            "heldout": SampleHeldout.wanted(self.pipeline),
            "reference": [FidelityReference(self.pipeline)],
        }

    def resources(self, hardware: Hardware) -> Resources:
        return FidelityReference(self.pipeline).resources(hardware)

    def make(self, job: Job) -> None:
        from winnow.evaluate.fidelity import divergence, final_states
        from winnow.tensors.files import read_tensors

        original, record = read_tensors(FidelityReference(self.pipeline).path)
        # In the reference's type, so that rounding does not pass for damage.
        runner = runner_for(self, job, record["dtype"], WriteCheckpoint(self.pipeline, self.variant).location)
        smaller = final_states(runner, _heldout_tokens(self.pipeline), f"fidelity {self.title}")
        sources = {key: divergence(runner, original[key], smaller[key]) for key in smaller}
        write_record(self.path, {"dtype": record["dtype"], "sources": sources})


def _heldout_tokens(pipeline: Pipeline) -> dict[str, "Tokens"]:
    from winnow.data.tokens import Tokens

    return {sample.key: Tokens.load(sample.path) for sample in SampleHeldout.wanted(pipeline)}
