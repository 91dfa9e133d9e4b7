"""Observe the experts inside the forward pass, with the routing that the model really used."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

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
            outputs = ungated_outputs(module, hidden, index, gates)
            inputs.append(hidden)
            measured.append(Statistics.of_batch(outputs, index, gates, mask.flatten().bool(), module.num_experts))
            return (outputs * gates[..., None]).sum(1).to(hidden.dtype)

        with intercept(experts, listen):
            yield inputs
        (statistics,) = measured
        self.statistics = statistics if self.statistics is None else self.statistics + statistics


@dataclass(frozen=True)
class Observation:
    source: int
    layer: int
    statistics: Statistics
    probe: Probe


def observe(
    runner: LayerRunner, sources: Sequence[Tokens], probe_size: int, seed: int, advance: Callable[[int], object]
) -> Iterator[Observation]:
    """Each as soon as it is whole. `advance` is told how many sequences have passed through one more layer."""
    chosen = [probe_weights(tokens.attention_mask, probe_size, seed) for tokens in sources]
    observers: dict[tuple[int, int], LayerObserver] = defaultdict(LayerObserver)
    for batches in runner.waves(sources):
        ending = [batch.source for batch in batches if batch.first + len(batch.ids) == len(sources[batch.source])]
        for index in range(runner.depth):
            layer, has_experts = runner.layer(index), index in runner.weights.architecture.moe_layers
            for place, batch in enumerate(batches):
                if has_experts:
                    batches[place] = _watch(runner, index, layer, batch, observers[batch.source, index], chosen)
                else:
                    batches[place] = runner.through(index, layer, batch)
                advance(len(batch.ids))
            del layer  # before the next is read
            runner.check_finite(index, batches)
            for source in ending if has_experts else []:
                observer = observers.pop((source, index))
                assert observer.statistics is not None
                yield Observation(source, index, observer.statistics, Probe.join(observer.probes))


def _watch(
    runner: LayerRunner, index: int, layer: nn.Module, batch: Batch, observer: LayerObserver, chosen: list[Tensor]
) -> Batch:
    architecture = runner.weights.architecture
    sequences, length = batch.ids.shape
    weight = chosen[batch.source][batch.first : batch.first + sequences, :length].flatten()
    rows = weight.nonzero()[:, 0].to(batch.ids.device, non_blocking=True)
    # Not always the experts' input: Gemma-4 normalises the two apart, and Nemotron-H may narrow the experts'.
    routed: list[Tensor] = []
    router = layer.get_submodule(architecture.router_owner)
    with (
        router.register_forward_pre_hook(lambda _, args: routed.append(args[0].flatten(0, -2)[rows])),
        observer.watching(runner.experts_of(layer), batch.mask) as inputs,
    ):
        batch = runner.through(index, layer, batch)
    roles = (architecture.tensors.get(role) for role in ("router", "router_bias"))
    logits = linear(routed[0].float(), *(layer.get_parameter(tensor.name).float() for tensor in roles if tensor))
    stream_norm = batch.hidden.flatten(0, 1)[rows].flatten(1).float().norm(dim=-1)
    observer.probes.append(Probe(inputs[0][rows], logits, stream_norm, weight[weight > 0]))
    return batch
