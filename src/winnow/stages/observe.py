"""The observe stages record each source's expert statistics, and a probe: a sample of every layer's inputs."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from winnow.engine.memory import Needs, observation_needs
from winnow.errors import WinnowError
from winnow.stages.fetch import FetchWeights
from winnow.stages.machine import runner_for
from winnow.stages.pipeline.artifact import Artifact, Inputs, Stage
from winnow.stages.pipeline.job import Job
from winnow.stages.pipeline.resources import Hardware, Resources, forward_minutes, on_device, reading_minutes
from winnow.stages.pipeline.shard import Shard, shard_count_warnings
from winnow.stages.sample import SampleCalibration
from winnow.store.checksums import record_checksums
from winnow.store.files import read_tensor_record, write_record

if TYPE_CHECKING:
    from torch import Tensor

    from winnow.prune.observe.sources import LayerFiles

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Statistics(Artifact):
    """One source's statistics and probe."""

    sample: SampleCalibration

    name = "statistics"
    output = "statistics/{key}.safetensors"
    setting_names = ("dtype", "probe_tokens", "seed", "seq_len")

    @property
    def label(self) -> str:
        return self.sample.label

    def inputs(self) -> Inputs:
        return {"weights": [FetchWeights(self.pipeline)], "tokens": [self.sample]}

    def stored_bytes(self) -> float:
        return _needs(self, self.pipeline.hardware(), self.sample.most_tokens, sources=1).output_bytes

    def write(self, tensors: dict[str, "Tensor"], dtype: str | None) -> None:
        from winnow.model.tensors.files import write_tensors

        count = read_tensor_record(self.sample.path)["tokens"]
        write_tensors(self.path, tensors, tokens=count, dtype=dtype)
        record_checksums(self.pipeline.results, self.path)
        log.info("Observed %d tokens of %s", count, self.sample.source.spec.label)


@dataclass(frozen=True)
class ObserveSources(Stage):
    """Observes the sources that have no statistics yet, or joins the shards that did.

    Snakemake deletes a job's output before it runs, so the output is only a list of the statistics.
    """

    name = "observe_sources"
    output = "statistics/{key}.json"
    setting_names = Statistics.setting_names

    def inputs(self) -> Inputs:
        return {"weights": [FetchWeights(self.pipeline)], "tokens": SampleCalibration.wanted(self.pipeline)}

    def waits_for(self) -> Inputs:
        return {"checks": self.pipeline.early_checks, "shards": self.shards()}

    def side_outputs(self) -> list[Statistics]:
        return [Statistics(self.pipeline, sample) for sample in SampleCalibration.wanted(self.pipeline)]

    def shards(self) -> list["ObserveShard"]:
        sequences = max(statistics.sample.sequences for statistics in self.side_outputs())
        return ObserveShard.split(self, self.settings.shards or min(len(self.run.devices.ids), sequences))

    def warnings(self, hardware: Hardware) -> list[str]:
        return shard_count_warnings(self, len(self.shards()))

    def is_stale(self) -> bool:
        return bool(self.missing())

    def missing(self) -> dict[str, Statistics]:
        """Return the statistics that are not stored yet, by the keys of their tokens."""
        return {statistics.sample.key: statistics for statistics in self.side_outputs() if not statistics.exists()}

    def resources(self, hardware: Hardware) -> Resources:
        if not self.shards():
            return self.share_resources(hardware, 1)
        largest = max(statistics.stored_bytes() for statistics in self.side_outputs())
        return Resources(host_bytes=3 * largest, minutes=reading_minutes(2 * largest * len(self.side_outputs())))

    def share_resources(self, hardware: Hardware, shards: int) -> Resources:
        samples = SampleCalibration.wanted(self.pipeline)
        tokens = -(-sum(sample.most_tokens for sample in samples) // shards)
        needs = _needs(self, hardware, tokens, len(samples))
        return on_device(hardware, needs, forward_minutes(self.run.model.layout, tokens))

    def make(self, job: Job) -> None:
        missing, files = self.missing(), self.layer_files(job)
        if self.shards():
            for statistics in missing.values():
                self._join_shards(statistics)
        else:
            for key in self.observe(job, (0, 1)):
                if key in missing:
                    missing.pop(key).write(*files.read(key))
            for key, statistics in missing.items():  # an earlier attempt observed these
                statistics.write(*files.read(key))
        write_record(self.path, {"statistics": [statistics.key for statistics in self.side_outputs()]})

    def layer_files(self, job: Job) -> "LayerFiles":
        from winnow.prune.observe.sources import LayerFiles

        return LayerFiles(job.progress, self.run.model.layout.moe_layers)

    def observe(self, job: Job, shard: tuple[int, int]) -> Iterator[str]:
        """Observe a shard of each missing source, and yield the key of its tokens when it is finished."""
        from winnow.prune.observe.sources import observe_sources

        if missing := list(self.missing()):
            settings = self.settings
            yield from observe_sources(
                runner_for(self, job, settings.dtype),
                {sample.key: sample.path for sample in self.inputs()["tokens"]},
                missing,
                self.layer_files(job),
                job.saves(),
                probe_tokens=settings.probe_tokens,
                seed=settings.seed,
                shard=shard,
                compiles=settings.compile,
            )

    def _join_shards(self, statistics: Statistics) -> None:
        from winnow.model.tensors.files import read_tensors
        from winnow.prune.observe.sources import joined

        key = statistics.sample.key
        shards = [read_tensors(shard.path, f"{key}/") for shard in self.shards()]
        if not all(key in record["sources"] for _, record in shards):
            for shard in self.shards():
                shard.path.unlink()
            raise WinnowError("A source's statistics were deleted while its shards waited. Run the same command again.")
        filled = [(tensors, record) for tensors, record in shards if tensors]  # a source may have fewer sequences
        statistics.write(
            joined([tensors for tensors, _ in filled], self.run.model.layout.moe_layers), filled[0][1]["dtype"]
        )


@dataclass(frozen=True)
class ObserveShard(Shard):
    """Observes one share of every source's sequences, into one file."""

    whole: ObserveSources

    name = "observe_shard"
    output = "shards/{key}.safetensors"

    def resources(self, hardware: Hardware) -> Resources:
        return self.whole.share_resources(hardware, self.count)

    def make(self, job: Job) -> None:
        from winnow.model.tensors.files import write_tensors

        missing, files = list(self.whole.missing()), self.whole.layer_files(job)
        for key in self.whole.observe(job, (self.index, self.count)):
            log.info("Finished this shard of %s", key)
        sources = {key: files.read(key) for key in missing}
        tensors = {f"{key}/{name}": tensor for key, (found, _) in sources.items() for name, tensor in found.items()}
        dtype = next((dtype for _, dtype in sources.values() if dtype), None)
        write_tensors(self.path, tensors, sources=missing, dtype=dtype)


def _needs(reader: Artifact, hardware: Hardware, tokens: int, sources: int) -> Needs:
    sizes = reader.setting_values("seq_len", "probe_tokens")
    return observation_needs(reader.run.model.layout, hardware.machine, tokens=tokens, sources=sources, **sizes)
