"""Observe the experts inside the forward pass, with the routing that the model really used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from winnow.data.tokens import Tokens
from winnow.models.runner import Batch, LayerRunner
from winnow.models.seam import intercept, ungated_outputs
from winnow.observe.probe import Probe, probe_weights
from winnow.observe.statistics import Statistics


@dataclass
class LayerObserver:
    """Collects one layer's statistics and probe, a batch at a time."""

    statistics: Statistics | None = None
    probes: list[Probe] = field(default_factory=list)

    @contextmanager
    def watching(self, experts: Any, mask: Tensor) -> Iterator[list[Tensor]]:
        """Count what passes through `experts` within the block, except padding. Yields the inputs seen.

        `mask` is the batch's attention mask. If the block fails, nothing of the batch is counted.
        """
        inputs: list[Tensor] = []
        measured: list[Statistics] = []

        def listen(module: Any, hidden: Tensor, index: Tensor, gates: Tensor) -> Tensor:
            outputs = ungated_outputs(module, hidden, index)
            inputs.append(hidden)
            measured.append(Statistics.of_batch(outputs, index, gates, mask.flatten().bool(), module.num_experts))
            return (outputs * gates[..., None]).sum(1).to(hidden.dtype)

        with intercept(experts, listen):
            yield inputs
        (statistics,) = measured
        self.statistics = statistics if self.statistics is None else self.statistics + statistics


@dataclass(frozen=True)
class _ProbeRows:
    """A batch's share of the probe."""

    rows: Tensor  # into the batch's flattened tokens
    weight: Tensor


def observe(
    runner: LayerRunner, tokens: Tokens, probe_size: int, seed: int, advance: Callable[[int], object]
) -> dict[int, tuple[Statistics, Probe]]:
    """By decoder layer index. `advance` is told how many sequences have passed through one more layer."""
    observers = {index: LayerObserver() for index in runner.weights.layout.moe_layers}
    weights = probe_weights(tokens.attention_mask, probe_size, seed)
    seen = 0

    def probe_rows(batch: Batch) -> _ProbeRows:
        nonlocal seen
        sequences, length = batch.mask.shape
        own = weights[seen : seen + sequences, :length].flatten()
        seen += sequences
        return _ProbeRows(own.nonzero()[:, 0].to(batch.hidden.device), own[own > 0])

    def step(index: int, layer: nn.Module, batch: Batch, share: _ProbeRows) -> Batch:
        if index not in observers:
            return batch.through(index, layer)
        with observers[index].watching(runner.experts_of(layer), batch.mask) as inputs:
            batch = batch.through(index, layer)
        stream_norm = batch.hidden.flatten(0, 1)[share.rows].float().norm(dim=-1)
        observers[index].probes.append(Probe(inputs[0][share.rows], stream_norm, share.weight))
        return batch

    for batches in runner.waves(tokens):
        shares = [probe_rows(batch) for batch in batches]
        for index in range(runner.depth):
            layer = runner.layer(index)
            for place, share in enumerate(shares):
                batches[place] = step(index, layer, batches[place], share)
                advance(len(batches[place].mask))
            runner.check_finite(index, batches)
    return {
        index: (observer.statistics, Probe.join(observer.probes))
        for index, observer in observers.items()
        if observer.statistics is not None
    }
