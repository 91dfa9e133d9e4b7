"""The stage in which the original writes the rows of the source `self-generated`."""

from dataclasses import dataclass

from winnow.data.sources.self_generated import NAME
from winnow.engine.budget import Needs
from winnow.stages.base.job import Job, open_whole
from winnow.stages.base.resources import Hardware, Resources, gigabytes, on_device, reading_minutes
from winnow.stages.base.stage import Stage
from winnow.stages.fetch import FetchWeights
from winnow.store.files import write_records

_TOKENS_PER_PASS = 50_000  # that are generated in about the time that reading the weights from disk takes


@dataclass(frozen=True, eq=False)
class GenerateRows(Stage):
    """Generates the rows for one draw. It loads the model whole, so that no choice of server changes a checkpoint."""

    weights: FetchWeights
    requests: str  # their digest
    sequences: int
    is_heldout: bool
    seq_len: int
    packing: bool
    seed: int
    dtype: str

    name = "generate_rows"
    output = "generated/{key}.jsonl"

    @property
    def label(self) -> str:
        return f"{NAME}-heldout" if self.is_heldout else NAME

    def decided_by(self) -> list[object]:
        return [*super().decided_by(), self.weights.model.identity]

    def resources(self, hardware: Hardware) -> Resources:
        gpus = self._gpus(hardware)
        needs, passes = self._needs(hardware, gpus), 3 + self.sequences * self.seq_len / _TOKENS_PER_PASS
        return on_device(hardware, needs, hardware.slowdown * passes * reading_minutes(needs.least_device_bytes), gpus)

    def warnings(self, hardware: Hardware) -> list[str]:
        needed, gpus = self._needs(hardware, 1).least_device_bytes, self._gpus(hardware)
        if hardware.holds(needed, gpus):
            return []
        return [
            f"{NAME} needs the whole original in memory: {gigabytes(needed)} GB, where there is "
            f"{gigabytes(gpus * hardware.machine.device_bytes)} GB. Name general text from a file or the Hub instead, "
            "as config/general.yaml does."
        ]

    def make(self, job: Job) -> None:
        from winnow.data.chat.render import load_tokenizer
        from winnow.evaluate.inference.general_text import Amount, general_rows

        model = self.weights.model
        stored = open_whole(model)
        tokenizer = load_tokenizer(model.folder(), model.trust_remote_code, model.chat_template)
        compute = stored.with_batch(job.compute(stored, self.dtype))
        rows = general_rows(
            stored.load(compute),
            tokenizer,
            compute,
            Amount(self.sequences, self.seq_len, self.packing),
            job.saves(),
            seed=self.seed,
            is_heldout=self.is_heldout,
            context_length=stored.context_length,
        )
        write_records(self.path, [{"row": row} for row in rows])

    def _gpus(self, hardware: Hardware) -> int:
        if hardware.machine.on_cpu or not self.host.shares_devices:
            return 1
        return self.host.gpus_per_job or hardware.gpus_to_hold(self._needs(hardware, 1).least_device_bytes)

    def _needs(self, hardware: Hardware, gpus: int) -> Needs:
        layout = self.weights.model.layout
        return hardware.whole_model_needs(layout, layout.experts, gpus)
