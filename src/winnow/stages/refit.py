"""The refit stage fits the kept experts' down projections to the original's outputs, a layer at a time."""

import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from winnow.pipeline.artifact import Inputs
from winnow.pipeline.job import Job
from winnow.pipeline.resources import Hardware, Resources, forward_minutes, on_device
from winnow.progress import progress
from winnow.runtime.memory import Needs, refit_needs
from winnow.stages.fetch import FetchWeights
from winnow.stages.machine import runner_for
from winnow.stages.sample import SampleCalibration, weighted_samples
from winnow.stages.step import Step
from winnow.storage import read_record, read_tensor_record, whole_folder, write_record

if TYPE_CHECKING:
    from winnow.checkpoint.apply import PlannedExperts
    from winnow.formats.weights import Weights

log = logging.getLogger(__name__)

_PASSES = 10  # a refit costs about this many forward passes


@dataclass(frozen=True)
class Refit(Step):
    """Writes the replacement tensors for one plan, in a file per layer."""

    name = "refit"
    step = "refit"
    output = "refits/{key}/refit.json"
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
        from winnow.checkpoint.apply import refit_file
        from winnow.data.tokens import Tokens
        from winnow.methods.refit import refit_layers, split_sequences
        from winnow.tensors.files import write_tensors

        settings = self.settings
        runner = runner_for(self, job, settings.dtype)
        planned = self.previous.experts(runner.weights)
        sources = [(Tokens.load(sample.path), weight) for sample, weight in weighted_samples(self).items()]
        fitting, checking = split_sequences(sources, settings.refit_tokens, settings.seed)
        layers = sorted(planned.plan.layers)
        with (
            whole_folder(self.location, job.progress / "layers") as draft,
            progress(f"refit {self.title}", len(layers)) as bar,
        ):
            if not refit_file(draft, layers[0]).exists():  # saved activations are useless without the layers before
                for path in job.progress.glob("*.*"):
                    path.unlink()
            for index, tensors, fit in refit_layers(runner, planned.layer, fitting, checking, job.saves()):
                write_tensors(refit_file(draft, index), tensors, ridge=fit.strength, error_share=fit.error_share)
                log.info("Layer %d: ridge %s leaves %s of the error", index, fit.strength, fit.error_share)
                bar.update(layers.index(index) + 1 - bar.n)
            fits = {index: read_tensor_record(refit_file(draft, index)) for index in layers}
            counts = {"fitting_tokens": fitting.tokens.count, "checking_tokens": checking.tokens.count}
            write_record(draft / self.path.name, {**counts, "dtype": runner.compute.dtype_name, "layers": fits})

    @property
    def _tokens(self) -> int:
        return min(self.settings.refit_tokens, sum(sample.most_tokens for sample in weighted_samples(self)))

    def _needs(self, hardware: Hardware) -> Needs:
        sizes = {"kept": self.variant.experts, "tokens": self._tokens, "seq_len": self.settings.seq_len}
        return refit_needs(self.run.model.layout, hardware.machine, **sizes)
