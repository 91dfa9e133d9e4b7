"""The observe stages record each source's expert statistics, and a probe: a sample of every layer's inputs."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from winnow.engine.budget import Needs
from winnow.errors import WinnowError
from winnow.prune.memory import observation_budget
from winnow.stages.base.job import Job, open_weights
from winnow.stages.base.resources import Hardware, Resources, on_device, reading_minutes
from winnow.stages.base.shard import Shard, Sharded
from winnow.stages.base.stage import Artifact, keys
from winnow.stages.fetch import FetchWeights
from winnow.stages.sample import SampleCalibration
from winnow.store.checksums import record_checksums
from winnow.store.files import read_tensor_record, write_record

if TYPE_CHECKING:
    from torch import Tensor

    from winnow.prune.observe.sources import LayerFiles

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Statistics(Artifact):
    """One source's statistics and probe."""

    weights: FetchWeights
    sample: SampleCalibration
    dtype: str
    probe_tokens: int

    name = "statistics"
    output = "statistics/{key}.safetensors"
    tag = "observe"

    @property
    def label(self) -> str:
        return self.sample.label

    def decided_by(self) -> list[object]:
        return [self.sample.key, self.weights.weights_key, self.dtype, self.probe_tokens]

    def needs(self, hardware: Hardware, tokens: int, sources: int) -> Needs:
        """Return the needs of a job that observes `tokens` in all, of so many sources like this one."""
        sizes = {"tokens": tokens, "sources": sources, "seq_len": self.sample.seq_len}
        return observation_budget(
            self.weights.model.layout, hardware.machine, probe_tokens=self.probe_tokens, **sizes
        ).needs

    def stored_bytes(self) -> float:
        return self.needs(self.host.hardware, self.sample.most_tokens, sources=1).output_bytes

    def write(self, tensors: dict[str, "Tensor"], dtype: str | None) -> None:
        from winnow.model.tensors.files import write_tensors

        count = read_tensor_record(self.sample.path)["tokens"]
        write_tensors(self.path, tensors, tokens=count, dtype=dtype)
        record_checksums(self.host.results, self.path)
        log.info("Observed %d tokens of %s", count, self.sample.title)


@dataclass(frozen=True, eq=False)
class ObserveShard(Shard):
    """Observes one share of every source's sequences, into one file."""

    name = "observe_shard"
    output = "shards/{key}.safetensors"


@dataclass(frozen=True, eq=False)
class ObserveSources(Sharded):
    """Observes the sources that have no statistics yet, or joins the shards that did.

    Snakemake deletes a job's output before it runs, so the output is only a list of the statistics.
    """

    weights: FetchWeights
    tokens: list[SampleCalibration]
    dtype: str
    probe_tokens: int

    name = "observe_sources"
    output = "statistics/{key}.json"
    tag = "observe"

    @property
    def label(self) -> str:
        return self.weights.label

    def decided_by(self) -> list[object]:
        return [keys(self.side_outputs())]

    def of(self, sample: SampleCalibration) -> Statistics:
        return Statistics(self.host, self.weights, sample, self.dtype, self.probe_tokens)

    def side_outputs(self) -> list[Statistics]:
        return list(map(self.of, self.tokens))

    def shards(self) -> list[Shard]:
        sequences = max(sample.sequences for sample in self.tokens)
        return [*ObserveShard.split(self, self.host.shards or min(self.host.hardware.gpus, sequences))]

    def is_stale(self) -> bool:
        return bool(self._missing())

    def resources(self, hardware: Hardware) -> Resources:
        if not self.shards():
            return self.shard_resources(hardware, 1)
        largest = max(statistics.stored_bytes() for statistics in self.side_outputs())
        return Resources(host_bytes=3 * largest, minutes=reading_minutes(2 * largest * len(self.tokens)))

    def shard_resources(self, hardware: Hardware, count: int) -> Resources:
        tokens = -(-sum(sample.most_tokens for sample in self.tokens) // count)
        needs = self.of(self.tokens[0]).needs(hardware, tokens, len(self.tokens))
        return on_device(hardware, needs, hardware.forward_minutes(self.weights.model.layout, tokens))

    def make(self, job: Job) -> None:
        missing, files = self._missing(), self._layer_files(job)
        if self.shards():
            for statistics in missing.values():
                self._join_shards(statistics)
        else:
            for key in self._observe(job, (0, 1)):
                if key in missing:
                    missing.pop(key).write(*files.read(key))
            for key, statistics in missing.items():  # an earlier attempt observed these
                statistics.write(*files.read(key))
        write_record(self.path, {"statistics": keys(self.side_outputs())})

    def make_shard(self, job: Job, shard: Shard) -> None:
        from winnow.model.tensors.files import write_tensors

        missing, files = list(self._missing()), self._layer_files(job)
        for key in self._observe(job, (shard.index, shard.count)):
            log.info("Finished this shard of %s", key)
        sources = {key: files.read(key) for key in missing}
        tensors = {f"{key}/{name}": tensor for key, (found, _) in sources.items() for name, tensor in found.items()}
        dtype = next((dtype for _, dtype in sources.values() if dtype), None)
        write_tensors(shard.path, tensors, sources=missing, dtype=dtype)

    def _missing(self) -> dict[str, Statistics]:
        """Return the statistics that are not stored yet, by the keys of their tokens."""
        return {statistics.sample.key: statistics for statistics in self.side_outputs() if not statistics.exists()}

    def _layer_files(self, job: Job) -> "LayerFiles":
        from winnow.prune.observe.sources import LayerFiles

        return LayerFiles(job.progress, self.weights.model.layout.moe_layers)

    def _observe(self, job: Job, shard: tuple[int, int]) -> Iterator[str]:
        """Observe a shard of each missing source, and yield the key of its tokens when it is finished."""
        from winnow.prune.observe.sources import observe_sources

        if missing := list(self._missing()):
            yield from observe_sources(
                job.runner(open_weights(self.weights.model), self.dtype, self.tokens[0].seq_len),
                {sample.key: sample.path for sample in self.tokens},
                missing,
                self._layer_files(job),
                job.saves(),
                probe_tokens=self.probe_tokens,
                seed=self.tokens[0].seed,
                shard=shard,
                compiles=self.host.compile,
            )

    def _join_shards(self, statistics: Statistics) -> None:
        from winnow.model.tensors.files import read_tensors
        from winnow.prune.observe.sources import joined

        key, layers = statistics.sample.key, self.weights.model.layout.moe_layers
        shards = [read_tensors(shard.path, f"{key}/") for shard in self.shards()]
        if not all(key in record["sources"] for _, record in shards):
            for shard in self.shards():
                shard.path.unlink()
            raise WinnowError("A source's statistics were deleted while its shards waited. Run the same command again.")
        filled = [(tensors, record) for tensors, record in shards if tensors]  # a source may have fewer sequences
        statistics.write(joined([tensors for tensors, _ in filled], layers), filled[0][1]["dtype"])
