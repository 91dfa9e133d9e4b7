"""The refit stage fits the kept experts' down projections to the original's outputs, a layer at a time."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from winnow.engine.memory import Needs, refit_needs
from winnow.stages.fetch import FetchWeights
from winnow.stages.machine import runner_for
from winnow.stages.pipeline.artifact import Inputs
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.resources import Hardware, Resources, forward_minutes, on_device
from winnow.stages.sample import SampleCalibration, load_samples, weighted_samples
from winnow.stages.step import Step
from winnow.store.files import read_record, whole_folder, write_record

if TYPE_CHECKING:
    from winnow.model.checkpoint.weights import Weights
    from winnow.prune.checkpoint.apply import PlannedExperts

_PASSES = 10  # a refit costs about this many forward passes


@dataclass(frozen=True)
class Refit(Step):
    """Writes the replacement tensors for one plan, in a file per layer."""

    name = "refit"
    step = "refit"
    output = "refits/{key}/refit.json"
    version = 3
    setting_names = ("refit_tokens", "source_weights", "dtype", "seed", "seq_len")

    def inputs(self) -> Inputs:
        return {
            "weights": [FetchWeights(self.pipeline)],
            "tokens": SampleCalibration.wanted(self.pipeline),
            "plan": [self.previous],
        }

    def stored_bytes(self) -> float:
        return self._needs(self.pipeline.hardware()).output_bytes

    def resources(self, hardware: Hardware) -> Resources:
        minutes = forward_minutes(self.run.model.layout, _PASSES * self._tokens)
        return on_device(hardware, self._needs(hardware), minutes)

    def recorded_settings(self) -> dict[str, Any]:
        return self.setting_values("refit_tokens")

    def recorded_results(self) -> dict[str, Any]:
        return {"refit": read_record(self.path)}

    def experts(self, original: "Weights") -> "PlannedExperts":
        return replace(self.previous.experts(original), refit_folder=self.location)

    def make(self, job: Job) -> None:
        from winnow.prune.refit.write import write_refit

        runner = runner_for(self, job, self.settings.dtype)
        planned = self.previous.experts(runner.weights)
        sources = load_samples(weighted_samples(self))
        options = self.setting_values("refit_tokens", "seed")
        options["description"] = f"refit {self.title}"
        with whole_folder(self.location, job.progress / "layers") as draft:
            write_record(draft / self.path.name, write_refit(runner, planned, sources, draft, job.saves(), **options))

    @property
    def _tokens(self) -> int:
        return min(self.settings.refit_tokens, sum(sample.most_tokens for sample in weighted_samples(self)))

    def _needs(self, hardware: Hardware) -> Needs:
        sizes = {"kept": self.variant.experts, "tokens": self._tokens, "seq_len": self.settings.seq_len}
        return refit_needs(self.run.model.layout, hardware.machine, **sizes)
