"""The stage in which the original writes the rows of the source `self-generated`."""

from dataclasses import dataclass

from winnow.data.self_generated import NAME
from winnow.engine.memory import Needs
from winnow.run.resolve.devices import shares_devices
from winnow.stages.fetch import FetchWeights
from winnow.stages.machine import compute_for, open_any_model
from winnow.stages.pipeline.artifact import Inputs, Stage
from winnow.stages.pipeline.forecast import gigabytes
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.resources import Hardware, Resources, on_device, reading_minutes
from winnow.stages.whole_model import fits, gpus_to_hold, whole_model_needs
from winnow.store.files import write_records

_TOKENS_PER_PASS = 50_000  # that are generated in about the time that reading the weights from disk takes


@dataclass(frozen=True)
class GenerateRows(Stage):
    """Generates the rows for one draw. It loads the model whole, so that no choice of server changes a checkpoint."""

    requests: str  # their digest
    sequences: int
    is_heldout: bool

    name = "generate_rows"
    output = "generated/{key}.jsonl"
    setting_names = ("seq_len", "packing", "seed", "dtype")

    @property
    def label(self) -> str:
        return f"{NAME}-heldout" if self.is_heldout else NAME

    def inputs(self) -> Inputs:
        return {"weights": [FetchWeights(self.pipeline)]}

    def facts(self) -> dict[str, object]:
        return {"model": self.run.model.identity}

    def resources(self, hardware: Hardware) -> Resources:
        gpus = self._gpus(hardware)
        needs, passes = self._needs(hardware, gpus), 3 + self.sequences * self.settings.seq_len / _TOKENS_PER_PASS
        return on_device(hardware, needs, passes * reading_minutes(needs.least_device_bytes), gpus)

    def warnings(self, hardware: Hardware) -> list[str]:
        needed, gpus = self._needs(hardware, 1).least_device_bytes, self._gpus(hardware)
        if fits(needed, hardware, gpus):
            return []
        return [
            f"{NAME} needs the whole original in memory: {gigabytes(needed)} GB, where there is "
            f"{gigabytes(gpus * hardware.machine.device_bytes)} GB. Name general text from a file or the Hub instead, "
            "as config/general.yaml does."
        ]

    def make(self, job: Job) -> None:
        from winnow.data.render import load_tokenizer
        from winnow.evaluate.general_text import Amount, general_rows

        settings, model = self.settings, self.run.model
        stored = open_any_model(model.folder(), model.trust_remote_code)
        tokenizer = load_tokenizer(model.folder(), model.trust_remote_code, model.chat_template)
        compute = stored.with_batch(compute_for(self, job, stored, settings.dtype))
        amount = Amount(self.sequences, settings.seq_len, settings.packing)
        rows = general_rows(
            stored.load(compute),
            tokenizer,
            compute,
            amount,
            job.saves(),
            seed=settings.seed,
            is_heldout=self.is_heldout,
            context_length=stored.context_length,
        )
        write_records(self.path, [{"row": row} for row in rows])

    def _gpus(self, hardware: Hardware) -> int:
        if hardware.machine.on_cpu or not shares_devices(self.settings.device):
            return 1
        return self.settings.gpus_per_job or gpus_to_hold(self._needs(hardware, 1).least_device_bytes, hardware)

    def _needs(self, hardware: Hardware, gpus: int) -> Needs:
        return whole_model_needs(self.run.model.layout, self.run.model.layout.experts, hardware, gpus)
