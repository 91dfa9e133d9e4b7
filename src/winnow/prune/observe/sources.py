"""Observe several sources in one pass over a model, keeping each finished layer on disk.

Memory then does not grow with the model's depth, and a kill loses no finished layer.
"""

import operator
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from winnow.data.tokens import Tokens
from winnow.engine.devices import CPU
from winnow.model.tensors.files import read_tensors, write_tensors
from winnow.prune.observe.probe import Probe
from winnow.prune.observe.store import parsed_form, stored_form
from winnow.store.saves import Saves

if TYPE_CHECKING:
    from winnow.engine.runner import LayerRunner


@dataclass(frozen=True)
class LayerFiles:
    """The files that hold each finished layer's statistics and probe, per source."""

    folder: Path
    layers: Sequence[int]

    def path(self, source: str, layer: int) -> Path:
        return self.folder / f"{source}-{layer}.safetensors"

    def read(self, source: str) -> tuple[dict[str, Tensor], str | None]:
        """Return a source's tensors, and the type that they were computed in. A shard may have had none of its rows."""
        if not any(self.path(source, layer).exists() for layer in self.layers):
            return {}, None
        files = [read_tensors(self.path(source, layer)) for layer in self.layers]
        return {name: tensor for tensors, _ in files for name, tensor in tensors.items()}, files[0][1]["dtype"]


def observe_sources(
    runner: "LayerRunner",
    token_files: Mapping[str, Path],
    missing: list[str],
    files: LayerFiles,
    saves: Saves,
    *,
    probe_tokens: int,
    seed: int,
    shard: tuple[int, int],
    compiles: bool | None,
) -> Iterator[str]:
    """Observe the `missing` sources, and yield each one's name when all its layers are in `files`."""
    # transformers is slow to import, and joining shards needs none of it.
    from winnow.prune.observe.observer import observe

    names = saves.record().get("sources", [])
    if not set(missing) <= set(names):
        shutil.rmtree(files.folder, ignore_errors=True)
        saves.save_record({"sources": (names := missing)})
    sources = [Tokens.load(token_files[name]) for name in names]
    for seen in observe(runner, sources, probe_tokens, seed, shard=shard, compiles=compiles, saves=saves):
        tensors = stored_form(seen.layer, seen.statistics, seen.probe)
        write_tensors(files.path(names[seen.source], seen.layer), tensors, dtype=runner.compute.dtype_name)
        if seen.layer == files.layers[-1]:
            yield names[seen.source]


def joined(shards: Sequence[dict[str, Tensor]], layers: Sequence[int]) -> dict[str, Tensor]:
    """Return the sum of the shards' statistics and the union of their probes, in stored form."""
    tensors: dict[str, Tensor] = {}
    for layer in layers:
        statistics, probes = zip(*(parsed_form(shard, layer, "", CPU) for shard in shards), strict=True)
        tensors |= stored_form(layer, reduce(operator.add, statistics), Probe.join(probes))
    return tensors
