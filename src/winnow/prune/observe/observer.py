"""Take calibration tokens through the layer runner, and go on from where an earlier attempt saved."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from winnow.data.tokens import Tokens
from winnow.engine.batch import Batch, stored_streams, with_streams
from winnow.engine.compiling import compile_parts
from winnow.engine.devices import CPU
from winnow.engine.memory import observation_demand
from winnow.engine.offload import Offloaded
from winnow.engine.runner import LayerRunner
from winnow.prune.observe.measure import fastest_measure
from winnow.prune.observe.probe import Probe, probe_weights
from winnow.prune.observe.statistics import Statistics
from winnow.prune.observe.store import parsed_form, stored_form
from winnow.prune.observe.watch import Seen, watching
from winnow.store.saves import Saves

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LayerSeen:
    """Holds one layer's finished statistics and probe for one source."""

    source: int
    layer: int
    statistics: Statistics
    probe: Probe


def observe(
    runner: LayerRunner,
    sources: Sequence[Tokens],
    probe_size: int,
    seed: int,
    advance: Callable[[int], object] | None = None,
    *,
    shard: tuple[int, int] = (0, 1),
    compiles: bool = False,
    saves: Saves | None = None,
) -> Iterator[LayerSeen]:
    """Yield each layer's result as soon as it is whole, unless it was yielded before the last save.

    `shard` is which of how many runs of each source's sequences to take. `advance` is told how many sequences have
    passed through one more layer.
    """
    saves = saves or Saves()
    runner.weights.check_head()
    parts = [shard_rows(len(tokens), *shard) for tokens in sources]
    chosen = [
        probe_weights(tokens.attention_mask, probe_size, seed)[rows]
        for tokens, rows in zip(sources, parts, strict=True)
    ]
    sources = [tokens[rows] for tokens, rows in zip(sources, parts, strict=True)]
    count = sum(tokens.input_ids.numel() for tokens in sources)
    length = max((tokens.input_ids.shape[1] for tokens in sources), default=1)
    layout, itemsize = runner.weights.layout, runner.compute.dtype.itemsize
    runner.prepare(observation_demand(layout, itemsize, count, length, probe_size, len(sources)))
    saved, record = runner.resume(saves)
    reached = tuple(record.get("reached", (0, 0)))  # a group of batches, and the layers that it has passed
    unfinished = _take_unfinished(saved, record.get("unfinished", []), runner.compute.device)

    def watch(layers: dict[int, nn.Module], batch: Batch) -> Batch:
        weights = chosen[batch.source][batch.first : batch.first + len(batch.ids), : batch.ids.shape[1]]
        measure = fastest_measure(runner.compute.device, compiles)
        with watching(runner.weights.architecture, layers, batch.mask, weights, measure) as seen:
            passed = runner.through(layers, batch)
        # Only now, so that a batch which fails counts for nothing.
        added = {(batch.source, index): part for index, part in seen.items()}
        unfinished.update({key: unfinished[key] + part if key in unfinished else part for key, part in added.items()})
        return passed

    def to_save(batches: list[Batch]) -> dict[str, Offloaded | Tensor]:
        tensors = stored_streams(batches)
        for (source, index), seen in unfinished.items():
            tensors |= stored_form(index, seen.statistics, seen.probe, f"{source}.")
        return tensors

    for number, batches in enumerate(runner.batch_groups(sources)):
        ending = [batch.source for batch in batches if batch.first + len(batch.ids) == len(sources[batch.source])]
        if number == reached[0]:
            batches[:] = with_streams(batches, saved)
        for group in runner.layer_groups:
            if (number, group.stop) <= reached:
                if advance:
                    advance(len(group) * sum(len(batch.ids) for batch in batches))
                continue
            layers = _layers(runner, group, compiles)
            runner.advance(layers, batches, advance, partial(watch, layers))
            del layers  # before the next are read
            for source, index in sorted(key for key in unfinished if key[0] in ending):
                seen = unfinished.pop((source, index))
                yield LayerSeen(source, index, seen.statistics, seen.probe)
            tensors = partial(to_save, batches if group.stop < runner.depth else [])
            runner.offer_save(saves, tensors, reached=(number, group.stop), unfinished=list(unfinished))
    runner.log_peaks()


def shard_rows(count: int, shard: int, shards: int) -> slice:
    """Return the rows of one shard, of `shards` that are about equal."""
    return slice(count * shard // shards, count * (shard + 1) // shards)


def _take_unfinished(
    saved: dict[str, Offloaded], keys: list[list[int]], device: torch.device
) -> dict[tuple[int, int], Seen]:
    """Return the partial results by source and layer, and leave only the batches' outputs in `saved`."""
    names = [name for name in saved if not name.startswith("stream.")]
    tensors = {name: saved.pop(name).copy_to(CPU) for name in names}
    parsed = {(source, index): parsed_form(tensors, index, f"{source}.", device) for source, index in keys}
    return {key: Seen(statistics, (probe,)) for key, (statistics, probe) in parsed.items()}


def _layers(runner: LayerRunner, group: range, compiles: bool) -> dict[int, nn.Module]:
    architecture, layers = runner.weights.architecture, runner.layers(group)
    watched = {path.partition(".")[0] for path in (architecture.experts_path, architecture.router_owner)}
    for index, layer in layers.items() if compiles else ():
        compile_parts(layer, but=watched if index in architecture.moe_layers else set())
    return layers
