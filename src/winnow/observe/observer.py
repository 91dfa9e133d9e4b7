"""Take calibration tokens through the layer runner, and go on from where an earlier attempt saved."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from winnow.data.tokens import Tokens
from winnow.observe.measure import fastest_measure
from winnow.observe.probe import Probe, probe_weights
from winnow.observe.statistics import Statistics
from winnow.observe.store import parsed_form, stored_form
from winnow.observe.watch import Seen, watching
from winnow.runtime.batch import Batch, stored_streams, with_streams
from winnow.runtime.compiling import compile_parts
from winnow.runtime.runner import LayerRunner
from winnow.saves import Saves

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LayerSeen:
    source: int
    layer: int
    statistics: Statistics
    probe: Probe


def observe(
    runner: LayerRunner,
    sources: Sequence[Tokens],
    probe_size: int,
    seed: int,
    advance: Callable[[int], object],
    *,
    shard: tuple[int, int] = (0, 1),
    compiles: bool = False,
    saves: Saves | None = None,
) -> Iterator[LayerSeen]:
    """Each as soon as it is whole; one that was yielded before the last save is not yielded again.

    `shard` is which of how many runs of each source's sequences to take. `advance` is told how many sequences have
    passed through one more layer.
    """
    saves = saves or Saves()
    parts = [shard_rows(len(tokens), *shard) for tokens in sources]
    chosen = [
        probe_weights(own.attention_mask, probe_size, seed)[rows] for own, rows in zip(sources, parts, strict=True)
    ]
    sources = [tokens[rows] for tokens, rows in zip(sources, parts, strict=True)]
    saved, record = runner.resume(saves)
    reached = tuple(record.get("reached", (0, 0)))  # a wave, and the layers that it has passed
    unfinished = {
        (source, index): Seen(statistics, (probe,))
        for source, index in record.get("unfinished", [])
        for statistics, probe in [parsed_form(saved, index, f"{source}.", runner.compute.device)]
    }

    def watch(layers: dict[int, nn.Module], batch: Batch) -> Batch:
        weights = chosen[batch.source][batch.first : batch.first + len(batch.ids), : batch.ids.shape[1]]
        measure = fastest_measure(runner.compute.device, compiles)
        with watching(runner.weights.architecture, layers, batch.mask, weights, measure) as seen:
            passed = runner.through(layers, batch)
        # Only now, so that a batch which fails counts for nothing.
        keys = {(batch.source, index): own for index, own in seen.items()}
        unfinished.update({key: unfinished[key] + own if key in unfinished else own for key, own in keys.items()})
        return passed

    def save(reached: tuple[int, int], batches: list[Batch], folder: Path) -> None:
        tensors: dict[str, object] = dict(stored_streams(batches) if reached[1] < runner.depth else {})
        for (source, index), seen in unfinished.items():
            tensors |= stored_form(index, seen.statistics, seen.probe, f"{source}.")
        runner.save(folder, tensors, reached=reached, unfinished=list(unfinished))

    for wave, batches in enumerate(runner.batch_groups(sources)):
        ending = [batch.source for batch in batches if batch.first + len(batch.ids) == len(sources[batch.source])]
        if wave == reached[0]:
            batches[:], saved = with_streams(batches, saved, runner.offload), dict[str, Tensor]()
        for stretch in runner.layer_groups:
            if (wave, stretch.stop) <= reached:
                advance(len(stretch) * sum(len(batch.ids) for batch in batches))
                continue
            layers = _layers(runner, stretch, compiles)
            runner.advance(layers, batches, advance, partial(watch, layers))
            del layers  # before the next are read
            for source, index in sorted(key for key in unfinished if key[0] in ending):
                seen = unfinished.pop((source, index))
                yield LayerSeen(source, index, seen.statistics, seen.probe)
            saves.offer(partial(save, (wave, stretch.stop), batches))


def shard_rows(count: int, shard: int, shards: int) -> slice:
    return slice(count * shard // shards, count * (shard + 1) // shards)


def _layers(runner: LayerRunner, stretch: range, compiles: bool) -> dict[int, nn.Module]:
    architecture, layers = runner.weights.architecture, runner.layers(stretch)
    watched = {path.partition(".")[0] for path in (architecture.experts_path, architecture.router_owner)}
    for index, layer in layers.items() if compiles else ():
        compile_parts(layer, but=watched if index in architecture.moe_layers else set())
    return layers
