"""The sensitivity stage measures what an error in each of the original's matrices costs, once for all variants."""

from dataclasses import dataclass

from winnow.quantise.memory import sensitivity_budget
from winnow.stages.base.job import Job, open_weights
from winnow.stages.base.resources import Hardware, Resources, on_device
from winnow.stages.base.stage import Stage
from winnow.stages.fetch import FetchWeights
from winnow.stages.sample import Calibration
from winnow.store.files import read_record, write_record

_MOST_TOKENS, _MOST_LENGTH = 8192, 512  # the starts of several sequences say more than a few whole ones
_MOST_POSITIONS = 2 * _MOST_TOKENS  # with the padding, which runs too
_PASSES = 3  # forward passes that it costs


@dataclass(frozen=True, eq=False)
class Sensitivity(Stage):
    """Takes a part of the calibration data forwards and backwards through the original."""

    weights: FetchWeights
    tokens: Calibration
    dtype: str

    name = "sensitivity"
    output = "sensitivity/{key}.json"

    @property
    def label(self) -> str:
        return self.weights.label

    def load(self) -> dict[str, float]:
        return read_record(self.path)["sensitivities"]

    def resources(self, hardware: Hardware) -> Resources:
        layout, tokens = self.weights.model.layout, min(_MOST_POSITIONS, self.tokens.most_tokens)
        needs = sensitivity_budget(layout, hardware.machine, tokens=tokens, seq_len=self._length).needs
        return on_device(hardware, needs, _PASSES * hardware.forward_minutes(layout, tokens))

    def make(self, job: Job) -> None:
        from winnow.quantise.sensitivity import drawn_starts, measure_sensitivities

        data = drawn_starts(self.tokens.load(), self._length, _MOST_TOKENS, _MOST_POSITIONS, self.tokens.seed)
        runner = job.runner(open_weights(self.weights.model), self.dtype, self._length)
        found = measure_sensitivities(runner, data, self.tokens.seed, "sensitivity")
        write_record(self.path, {"tokens": data.tokens.count, "sensitivities": found})

    @property
    def _length(self) -> int:
        return min(_MOST_LENGTH, self.tokens.seq_len)
