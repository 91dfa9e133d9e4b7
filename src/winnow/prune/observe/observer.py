"""Sweep calibration tokens through a model, and add up what each layer's experts do."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from winnow.data.tokens import Tokens
from winnow.engine.batch import Batch
from winnow.engine.compiling import compile_parts, repays_compiling
from winnow.engine.resume import Totals
from winnow.engine.runner import LayerRunner
from winnow.engine.sweep import Step, sweep
from winnow.prune.memory import observation_budget
from winnow.prune.observe.probe import Probe, probe_weights
from winnow.prune.observe.statistics import Statistics
from winnow.prune.observe.store import parsed_form, stored_form
from winnow.prune.observe.watch import Seen, fastest_measure, watching
from winnow.store.saves import Saves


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
    *,
    shard: tuple[int, int] = (0, 1),
    compiles: bool | None = False,
    saves: Saves | None = None,
) -> Iterator[LayerSeen]:
    """Yield each layer's result as soon as it is whole, unless it was yielded before the last save.

    `shard` is which of how many runs of each source's sequences to take. `compiles=None` compiles where that repays.
    """
    runner.weights.check_head()
    parts = [shard_rows(len(tokens), *shard) for tokens in sources]
    chosen = [
        probe_weights(tokens.attention_mask, probe_size, seed)[rows]
        for tokens, rows in zip(sources, parts, strict=True)
    ]
    sources = [tokens[rows] for tokens, rows in zip(sources, parts, strict=True)]
    layout, device = runner.weights.layout, runner.compute.device
    if compiles is None:
        compiles = repays_compiling(device, sum(tokens.count for tokens in sources), layout.depth, layout.width)
    measure = fastest_measure(device, compiles)
    unfinished: dict[tuple[int, int], Seen] = {}  # by source and layer

    def watch(step: Step, batch: Batch) -> AbstractContextManager[dict[int, Seen]]:
        weights = chosen[batch.source][batch.first : batch.first + len(batch.ids), : batch.ids.shape[1]]
        return watching(runner.weights.architecture, step.layers, batch.mask, weights, measure)

    def keep(batch: Batch, seen: dict[int, Seen]) -> None:
        for index, part in seen.items():
            key = batch.source, index
            unfinished[key] = unfinished[key] + part if key in unfinished else part

    budget = partial(observation_budget, probe_tokens=probe_size, sources=len(sources))
    totals = Totals(partial(_stored, unfinished), lambda tensors: unfinished.update(_parsed(tensors, device)))
    for step in sweep(runner, sources, budget, "observe", saves, totals=totals):
        if compiles:
            _compile(step)
        step.advance(partial(watch, step), keep)
        step.release()  # the caller may need the room
        ending = [batch.source for batch in step.batches if batch.first + len(batch.ids) == len(sources[batch.source])]
        for source, index in sorted(key for key in unfinished if key[0] in ending):
            seen = unfinished.pop((source, index))
            yield LayerSeen(source, index, seen.statistics, seen.probe)


def shard_rows(count: int, shard: int, shards: int) -> slice:
    """Return the rows of one shard, of `shards` that are about equal."""
    return slice(count * shard // shards, count * (shard + 1) // shards)


def _stored(unfinished: dict[tuple[int, int], Seen]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for (source, index), seen in unfinished.items():
        tensors |= stored_form(index, seen.statistics, seen.probe, f"{source}.")
    return tensors


def _parsed(tensors: dict[str, Tensor], device: torch.device) -> Iterator[tuple[tuple[int, int], Seen]]:
    for source, index in {(int(source), int(index)) for source, _, index, _ in (name.split(".") for name in tensors)}:
        statistics, probe = parsed_form(tensors, index, f"{source}.", device)
        yield (source, index), Seen(statistics, (probe,))


def _compile(step: Step) -> None:
    architecture = step.runner.weights.architecture
    watched = {path.partition(".")[0] for path in (architecture.experts_path, architecture.router_owner)}
    for index, layer in step.layers.items():
        compile_parts(layer, but=watched if index in architecture.moe_layers else set())
