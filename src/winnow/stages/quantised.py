"""The base class of the stages that write a variant in another format than the original's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from winnow.stages.fetch import FetchWeights
from winnow.stages.pipeline.artifact import Inputs
from winnow.stages.sample import SampleCalibration, weighted_samples
from winnow.stages.step import VariantStage
from winnow.stages.write import CheckpointStage, WriteCheckpoint
from winnow.store.files import read_record


@dataclass(frozen=True)
class ReadsUnquantised(VariantStage):
    """A stage that reads a variant's weights in the original's format, or with no experts removed the original's."""

    @property
    def unquantised(self) -> WriteCheckpoint | None:
        return WriteCheckpoint(self.pipeline, self.variant.unquantised) if self.variant.steps else None

    @property
    def unquantised_folder(self) -> Path:
        return self.unquantised.location if self.unquantised else self.run.model.folder()

    @property
    def calibration_tokens(self) -> int:
        """The stage must declare `source_weights`."""
        return sum(sample.most_tokens for sample in weighted_samples(self))

    def inputs(self) -> Inputs:
        return {"weights": [FetchWeights(self.pipeline)], "checkpoint": [self.unquantised] if self.unquantised else []}


@dataclass(frozen=True)
class QuantisedCheckpoint(ReadsUnquantised, CheckpointStage):
    def stored_bytes(self) -> float:
        return self.variant.predicted_bytes

    def finish(self, draft: Path, samples: list[SampleCalibration], quantisation: dict[str, Any]) -> None:
        """Write winnow.json and the card. `quantisation` says how, and holds `size_bytes`."""
        from winnow.prune.checkpoint.write import library_versions, write_description

        model = self.run.model
        if self.unquantised:
            record = read_record(self.unquantised.path)
        else:
            layers = {str(layer): {"keep": list(range(self.variant.experts))} for layer in model.layout.moe_layers}
            record = self.calibration_record(samples) | {"parameters": model.layout.parameters}
            record["plan"] = {"experts": self.variant.experts, "layers": layers}
            record["settings"] |= {"method": self.variant.method, "ratio": 0.0}
        record["settings"]["format"] = self.variant.format
        record |= {
            "versions": library_versions(),
            "size_bytes": quantisation["size_bytes"],
            "quantisation": quantisation,
        }
        write_description(draft, model.folder(), model.layout, record)
