"""The base classes of a stage whose work can be split over jobs, and of each such job."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from winnow.stages.base.job import Job
from winnow.stages.base.resources import Hardware, Resources
from winnow.stages.base.stage import Inputs, Stage


@dataclass(frozen=True, eq=False)
class Sharded(Stage):
    """A stage that does its work itself, or joins the outputs of its shards."""

    def shards(self) -> list["Shard"]:
        raise NotImplementedError

    def make_shard(self, job: Job, shard: "Shard") -> None:
        raise NotImplementedError

    def shard_resources(self, hardware: Hardware, count: int) -> Resources:
        """Estimate what one of `count` shards needs."""
        raise NotImplementedError

    def prerequisites(self) -> Inputs:
        return {**super().prerequisites(), "shards": self.shards()}

    def warnings(self, hardware: Hardware) -> list[str]:
        """Warn if saved work was split into another number of shards, and so can't be used."""
        results, key, shards = self.host.results, self.key, max(1, len(self.shards()))
        paths = [*results.glob(f"progress/*-{key}@*of*"), *results.glob(f"shards/{key}@*of*")]
        counts = {int(path.name.rpartition("@")[2].partition("of")[2].partition(".")[0]) for path in paths}
        counts |= {1} if any(results.glob(f"progress/{self.name}-{key}/*")) else set()
        if not counts or shards in counts:
            return super().warnings(hardware)
        return [
            *super().warnings(hardware),
            f"{self.name} {self.title} starts again, since its saved work has shards={max(counts)} and this run has "
            f"{shards}. To go on from that work, stop and set shards={max(counts)}.",
        ]


@dataclass(frozen=True, eq=False)
class Shard(Stage):
    """One of `count` jobs whose outputs the stage `whole` joins. It has that stage's inputs."""

    whole: Sharded
    index: int
    count: int

    is_result = False

    @classmethod
    def split(cls, whole: Sharded, count: int) -> list[Self]:
        """Return a stage's shards. One that is not split has none."""
        indices = range(count if count > 1 else 0)
        return [cls(whole.host, whole, index, count, waits_for=whole.waits_for) for index in indices]

    @cached_property
    def key(self) -> str:
        return f"{self.whole.key}@{self.index + 1}of{self.count}"

    @property
    def title(self) -> str:
        return f"{self.whole.title}, shard {self.index + 1} of {self.count}"

    @property
    def needs_llama_cpp(self) -> bool:
        return self.whole.needs_llama_cpp

    def inputs(self) -> Inputs:
        return self.whole.inputs()

    def resources(self, hardware: Hardware) -> Resources:
        return self.whole.shard_resources(hardware, self.count)

    def make(self, job: Job) -> None:
        self.whole.make_shard(job, self)
