"""The quantise stage writes a variant as a compressed-tensors checkpoint."""

from dataclasses import dataclass
from typing import Self

from winnow.data.template_files import write_template
from winnow.engine.quantise_memory import quantise_needs
from winnow.model.architecture import vllm
from winnow.model.architecture.split import planned_gpus
from winnow.run.config.values import COMPRESSED_FORMATS
from winnow.stages.machine import runner_for
from winnow.stages.pipeline.artifact import Inputs
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.resources import Hardware, Resources, forward_minutes, on_device
from winnow.stages.quantised import QuantisedCheckpoint
from winnow.stages.sample import SampleCalibration, load_samples, weighted_samples
from winnow.store.files import whole_folder

_PASSES, _REFIT_PASSES = 5, 10  # forward passes that GPTQ costs, and that fitting to the original adds


@dataclass(frozen=True)
class Quantise(QuantisedCheckpoint):
    """Rounds the weights a layer at a time: by GPTQ on the calibration tokens, or for fp8 without data."""

    name = "quantise"
    setting_names = (*QuantisedCheckpoint.setting_names, "source_weights", "refit_tokens")

    def facts(self) -> dict[str, object]:
        """Each is stated only where it changes what is written, so that other checkpoints keep their keys."""
        layout, format = self.run.model.layout, self.variant.format
        split, whole = (layout.split.in_format(format, gpus) for gpus in (self._gpus, 1))
        is_regrouped = split.group_size != whole.group_size or any(
            split.quantises(width) != whole.quantises(width) for width in split.dense_widths
        )
        facts = {
            "calibration version": self._samples and 2,
            "gpus": is_regrouped and self._gpus,
            "global scales": format == "nvfp4",
            "without the original's settings": bool(layout.quantisation),
            "ignores towers": layout.has_towers,
            "follows vllm": vllm.family(layout.model_type) in (*vllm.FUSES_PLAIN, *vllm.SINGLE_EXPERTS),
        }
        return super().facts() | {name: value for name, value in facts.items() if value}

    @classmethod
    def wanted(cls, pipeline: Pipeline) -> list[Self]:
        return [cls(pipeline, variant) for variant in pipeline.run.variants if variant.format in COMPRESSED_FORMATS]

    def inputs(self) -> Inputs:
        return super().inputs() | {"tokens": list(self._samples)}

    def resources(self, hardware: Hardware) -> Resources:
        layout, tokens = self.run.model.layout, min(self.settings.refit_tokens, self.calibration_tokens)
        sizes = {"kept": self.variant.experts, "tokens": tokens, "seq_len": self.settings.seq_len}
        needs = quantise_needs(
            layout, hardware.machine, format=self.variant.format, against_original=self._refits, **sizes
        )
        passes = bool(self._samples) * (_PASSES + self._refits * _REFIT_PASSES)
        return on_device(hardware, needs, forward_minutes(layout, passes * tokens))

    def make(self, job: Job) -> None:
        from winnow.quantise.write import write_quantised

        runner = runner_for(self, job, self.settings.dtype, self.unquantised_folder)
        with whole_folder(self.location, job.progress / "checkpoint") as draft:
            quantisation = write_quantised(
                runner,
                self.variant.format,
                load_samples(self._samples),
                draft,
                job.saves(),
                original=runner_for(self, job, runner.compute.dtype_name) if self._refits else None,
                most_tokens=self.settings.refit_tokens,
                seed=self.settings.seed,
                gpus=self._gpus,
                description=f"quantise {self.title}",
            )
            write_template(draft, self.run.model.chat_template)
            self.finish(draft, list(self._samples), quantisation)

    @property
    def _gpus(self) -> int:
        """The original's size decides, so that a smaller model starts wherever that did."""
        return planned_gpus(self.run.model.layout.parameters)

    @property
    def _samples(self) -> dict[SampleCalibration, float]:
        return {} if self.variant.format == "fp8" else weighted_samples(self)

    @property
    def _refits(self) -> bool:
        return bool(self._samples) and "refit" in self.variant.steps
