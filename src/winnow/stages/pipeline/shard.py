"""The base class of a job that does a share of another stage's work."""

from dataclasses import dataclass
from typing import Self

from winnow.stages.pipeline.artifact import Inputs, Stage
from winnow.stages.pipeline.keys import shard_key


@dataclass(frozen=True)
class Shard(Stage):
    """One of `count` jobs whose outputs the stage `whole` joins. It has that stage's inputs."""

    whole: Stage
    index: int
    count: int

    is_result = False

    @classmethod
    def split(cls, whole: Stage, count: int) -> list[Self]:
        """Return the shards of a stage. A stage that is not split does the work itself, and has none."""
        return [cls(whole.pipeline, whole, index, count) for index in range(count)] if count > 1 else []

    @property
    def key(self) -> str:
        return shard_key(self.whole.key, self.index, self.count)

    @property
    def title(self) -> str:
        return f"{self.whole.title}, shard {self.index + 1} of {self.count}"

    def inputs(self) -> Inputs:
        return self.whole.inputs()

    def waits_for(self) -> Inputs:
        return {"checks": self.pipeline.early_checks}


def shard_count_warnings(whole: Stage, shards: int) -> list[str]:
    """Return a warning if a stage's saved work was split into another number of shards, and so can't be used."""
    results, key = whole.pipeline.results, whole.key
    paths = [*results.glob(f"progress/*-{key}@*of*"), *results.glob(f"shards/{key}@*of*")]
    counts = {int(path.name.rpartition("@")[2].partition("of")[2].partition(".")[0]) for path in paths}
    counts |= {1} if any(results.glob(f"progress/{whole.name}-{key}/*")) else set()
    if not counts or max(1, shards) in counts:
        return []
    return [
        f"{whole.name} {whole.title} starts again, since its saved work has shards={max(counts)} and this run has "
        f"{max(1, shards)}. To go on from that work, stop and set shards={max(counts)}."
    ]
