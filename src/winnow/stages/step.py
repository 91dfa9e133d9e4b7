"""The base class of the steps that make up a variant: its plan, and whatever follows it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from winnow.evaluate.subjects import Variant
from winnow.stages.pipeline.artifact import Stage
from winnow.stages.pipeline.graph import Pipeline

if TYPE_CHECKING:
    from winnow.model.checkpoint.weights import Weights
    from winnow.prune.checkpoint.apply import PlannedExperts


@dataclass(frozen=True)
class VariantStage(Stage):
    """A stage with one job for each smaller model."""

    variant: Variant

    @property
    def label(self) -> str:
        return self.run.smaller(self.variant).stem

    @property
    def title(self) -> str:
        return self.variant.label


@dataclass(frozen=True)
class Step(VariantStage):
    """The last step of its variant. Variants that begin with the same steps share them."""

    step: ClassVar[str]  # its name in a variant's steps, and in `methods.catalog.LATER_STEPS`

    @property
    def previous(self) -> "Step":
        return steps_of(self.pipeline, self.variant)[-2]

    def experts(self, original: "Weights") -> "PlannedExperts":
        """Return the smaller model's experts as this step leaves them."""
        raise NotImplementedError

    def recorded_settings(self) -> dict[str, Any]:
        """Return the settings that `winnow.json` names for this step."""
        return {}

    def recorded_results(self) -> dict[str, Any]:
        """Return the entries that this step adds to `winnow.json`."""
        return {}


def steps_of(pipeline: Pipeline, variant: Variant) -> list[Step]:
    kinds = {stage.step: stage for stage in pipeline.stages.values() if issubclass(stage, Step)}
    return [kinds[step](pipeline, variant.first_steps(count)) for count, step in enumerate(variant.steps, 1)]
