"""The refit stage fits the kept experts' down projections to the original's outputs, a layer at a time."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from winnow.engine.budget import Needs
from winnow.prune.memory import refit_budget
from winnow.stages.base.job import Job, open_weights
from winnow.stages.base.resources import Hardware, Resources, on_device
from winnow.stages.base.variant import Step
from winnow.stages.sample import Calibration
from winnow.store.files import read_record, whole_folder, write_record

if TYPE_CHECKING:
    from winnow.model.checkpoint.weights import Weights
    from winnow.prune.checkpoint.apply import PlannedExperts

_PASSES = 10  # a refit costs about this many forward passes


@dataclass(frozen=True, eq=False)
class Refit(Step):
    """Writes the replacement tensors for one plan, in a file per layer."""

    plan: Step
    tokens: Calibration
    dtype: str
    refit_tokens: int

    name = "refit"
    output = "refits/{key}/refit.json"
    version = 3

    def decided_by(self) -> list[object]:
        return [self.plan.key, self.refit_tokens]  # the plan's key covers the rest

    def stored_bytes(self) -> float:
        return self._needs(self.host.hardware).output_bytes

    def resources(self, hardware: Hardware) -> Resources:
        return on_device(
            hardware, self._needs(hardware), hardware.forward_minutes(self.layout, _PASSES * self._token_count)
        )

    def recorded_settings(self) -> dict[str, Any]:
        return {"refit_tokens": self.refit_tokens}

    def recorded_results(self) -> dict[str, Any]:
        return {"refit": read_record(self.path)}

    def experts(self, original: "Weights") -> "PlannedExperts":
        return replace(self.plan.experts(original), refit_folder=self.location)

    def make(self, job: Job) -> None:
        from winnow.prune.refit.write import write_refit

        runner = job.runner(open_weights(self.original), self.dtype, self.tokens.seq_len)
        with whole_folder(self.location, job.progress / "layers") as draft:
            record = write_refit(
                runner,
                self.plan.experts(runner.weights),
                self.tokens.load(),
                draft,
                job.saves(),
                refit_tokens=self.refit_tokens,
                seed=self.tokens.seed,
                description=f"refit {self.title}",
            )
            write_record(draft / self.path.name, record)

    @property
    def _token_count(self) -> int:
        return min(self.refit_tokens, self.tokens.most_tokens)

    def _needs(self, hardware: Hardware) -> Needs:
        sizes = {"kept": self.variant.experts, "tokens": self._token_count, "seq_len": self.tokens.seq_len}
        return refit_budget(self.layout, hardware.machine, **sizes).needs
