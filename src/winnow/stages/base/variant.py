"""The base classes of the stages that make a smaller model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from winnow.evaluate.subjects import Subject, Variant
from winnow.model.architecture.layout import Layout
from winnow.model.resolved import Original
from winnow.stages.base.stage import Stage
from winnow.stages.fetch import FetchWeights

if TYPE_CHECKING:
    from winnow.model.checkpoint.weights import Weights
    from winnow.prune.checkpoint.apply import PlannedExperts


@dataclass(frozen=True, eq=False)
class VariantStage(Stage):
    """A stage with one job for each smaller model."""

    variant: Variant
    weights: FetchWeights

    @property
    def original(self) -> Original:
        return self.weights.model

    @property
    def layout(self) -> Layout:
        """The original's."""
        return self.original.layout

    @property
    def label(self) -> str:
        return Subject(
            method=self.variant.method, name=self.original.name, model=self.original, variant=self.variant
        ).stem

    @property
    def title(self) -> str:
        return self.variant.label


@dataclass(frozen=True, eq=False)
class Step(VariantStage):
    """A plan, or what follows it. Variants that begin with the same steps share them."""

    def experts(self, original: "Weights") -> "PlannedExperts":
        """Return the smaller model's experts as this step leaves them."""
        raise NotImplementedError

    def recorded_settings(self) -> dict[str, Any]:
        """Return the settings that `winnow.json` names for this step."""
        return {}

    def recorded_results(self) -> dict[str, Any]:
        """Return the entries that this step adds to `winnow.json`."""
        return {}
