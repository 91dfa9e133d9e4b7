"""The quantise stage writes a variant as a compressed-tensors or an MLX checkpoint."""

from dataclasses import dataclass
from typing import Any

from winnow.data.chat.template_files import write_template
from winnow.model.architecture.split import planned_gpus
from winnow.quantise.memory import quantise_needs
from winnow.stages.base.job import Job, open_weights
from winnow.stages.base.resources import Hardware, Resources, on_device
from winnow.stages.sample import Calibration
from winnow.stages.sensitivity import Sensitivity
from winnow.stages.write import RoundedCheckpoint
from winnow.store.files import whole_folder

_PASSES = 6  # forward passes that the rounding costs


@dataclass(frozen=True, eq=False)
class Quantise(RoundedCheckpoint):
    """Rounds the weights a layer at a time: by GPTQ on the calibration tokens, or plainly if it is given none."""

    tokens: Calibration
    most_tokens: int  # of them, that it reads
    dtype: str
    sensitivity: Sensitivity | None  # for a format that fills a budget

    name = "quantise"
    version = 2

    def recorded_settings(self) -> dict[str, Any]:
        format, budget = self.variant.stored_as, self.variant.predicted_bytes / 1e9
        return {"fit_gb": budget, "runtime": format.container.runtimes[0]} if format.fills_budget else {}

    @property
    def gpus(self) -> int:
        """The GPUs that it must split over. The original's size decides, so that it starts wherever that did."""
        return planned_gpus(self.layout.parameters)

    def resources(self, hardware: Hardware) -> Resources:
        tokens = min(self.most_tokens, self.tokens.most_tokens)
        sizes = {"kept": self.variant.experts, "tokens": tokens, "seq_len": self.tokens.seq_len}
        format = self.variant.stored_as
        needs = quantise_needs(
            self.layout, hardware.machine, format.bits, format.reads_data, against_original=self._refits, **sizes
        )
        return on_device(hardware, needs, hardware.forward_minutes(self.layout, _PASSES * tokens))

    def make(self, job: Job) -> None:
        from winnow.quantise.containers.write import write_quantised

        seq_len = self.tokens.seq_len
        runner = job.runner(self._open_unquantised(job), self.dtype, seq_len)
        original = job.runner(open_weights(self.original), runner.compute.dtype_name, seq_len) if self._refits else None
        with whole_folder(self.location, job.progress / "checkpoint") as draft:
            quantisation = write_quantised(
                runner,
                self.variant.format,
                self.tokens.load(),
                draft,
                job.saves(),
                original=original,
                most_tokens=self.most_tokens,
                seed=self.tokens.seed,
                gpus=self.gpus,
                budget=self.variant.predicted_bytes,
                sensitivities=self.sensitivity.load() if self.sensitivity else None,
                description=f"quantise {self.title}",
            )
            write_template(draft, self.original.chat_template)
            self._describe(job, draft, quantisation)

    @property
    def _refits(self) -> bool:
        return bool(self.tokens) and "refit" in self.variant.steps
