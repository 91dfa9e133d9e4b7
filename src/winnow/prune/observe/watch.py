"""Watch and measure decoder layers inside the forward pass, with the routing that the model really used.

Letters: T tokens, K experts per token, E experts, D stream width.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from winnow.engine.backends import can_group, intercept, outputs_by_expert, ungated_outputs
from winnow.engine.compiling import compiled
from winnow.model.architecture.derive import Architecture
from winnow.model.tensors.transfer import to_device
from winnow.prune.observe.probe import Probe
from winnow.prune.observe.statistics import Statistics

# Runs a layer's experts, and returns their output [T, D] and its statistics. The mask [T] is false on padding.
Measure = Callable[[Any, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Statistics]]


@dataclass(frozen=True)
class Seen:
    """Holds one layer's statistics and probes for the tokens so far."""

    statistics: Statistics
    probes: tuple[Probe, ...]

    @property
    def probe(self) -> Probe:
        return Probe.join(self.probes)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.statistics + other.statistics, self.probes + other.probes)


@contextmanager
def watching(
    architecture: Architecture, layers: Mapping[int, nn.Module], mask: Tensor, chosen: Tensor, measure: Measure
) -> Iterator[dict[int, Seen]]:
    """Yield what each layer with experts sees of one batch, filled in as they run.

    `mask` is the batch's attention mask, and `chosen`, on the host, holds each token's weight in the probe.
    """
    real, weight, seen = mask.flatten().bool(), chosen[chosen > 0], dict[int, Seen]()
    rows = to_device(chosen.flatten().nonzero()[:, 0], mask.device)
    latest: dict[str, Any] = {}

    def before_router(router: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        # Not always the experts' input: Gemma-4 normalises the two apart, and Nemotron-H may narrow the experts'.
        latest.setdefault("routed", arguments[0].flatten(0, -2)[rows.to(arguments[0].device)])

    def run_experts(experts: Any, hidden: Tensor, index: Tensor, gates: Tensor) -> Tensor:
        output, latest["statistics"] = measure(experts, hidden, index, gates, real.to(hidden.device))
        latest["inputs"] = hidden[rows.to(hidden.device)]
        return output

    def after_layer(layer: nn.Module, _: object, output: Any) -> None:
        roles = (architecture.tensors.get(role) for role in ("router", "router_bias"))
        logits = linear(latest.pop("routed").float(), *(layer.get_parameter(t.name).float() for t in roles if t))
        stream = output[0] if isinstance(output, tuple) else output
        stream_norm = stream.flatten(0, 1)[rows.to(stream.device)].flatten(1).float().norm(dim=-1)
        seen[indices[layer]] = Seen(
            latest.pop("statistics"), (Probe(latest.pop("inputs"), logits, stream_norm, weight),)
        )

    indices = {layer: index for index, layer in layers.items() if index in architecture.moe_layers}
    with ExitStack() as hooks:
        for layer in indices:
            hooks.enter_context(layer.get_submodule(architecture.router_owner).register_forward_pre_hook(before_router))
            hooks.enter_context(intercept(layer.get_submodule(architecture.experts_path), run_experts))
            hooks.enter_context(layer.register_forward_hook(after_layer))
        yield seen


def fastest_measure(device: torch.device, compiles: bool = False) -> Measure:
    if compiles:
        return partial(grouped_measure, compiles=True)
    return measure_by_expert if device.type == "cpu" else grouped_measure


def measure_by_expert(
    experts: Any, hidden: Tensor, index: Tensor, gates: Tensor, mask: Tensor
) -> tuple[Tensor, Statistics]:
    """Measure each expert's outputs while they are in a CPU's cache. Padding is not computed."""
    count, real = experts.num_experts, mask.nonzero()[:, 0]
    output = torch.zeros_like(hidden, dtype=torch.float32)
    sums, pairs = output.new_zeros(count, hidden.shape[1]), []
    for expert, rows, row_gates, outputs in outputs_by_expert(experts, hidden, index, gates, real):
        outputs = outputs.float()
        sums[expert] = outputs.sum(0)
        pairs.append((torch.full_like(rows, expert), row_gates, outputs.norm(dim=-1), _largest(outputs)))
        output.index_add_(0, rows, outputs.mul_(row_gates[:, None]))
    bucket, gate, norm, largest = map(torch.cat, zip(*pairs, strict=True))
    return output.to(hidden.dtype), Statistics.of_pairs(bucket, gate, norm, largest, sums)


def grouped_measure(
    experts: Any, hidden: Tensor, *routing: Tensor, compiles: bool = False
) -> tuple[Tensor, Statistics]:
    """Measure all experts at once, with nothing that makes the host wait for an accelerator."""
    if not can_group(experts, hidden):
        return measure_by_expert(experts, hidden, *routing)
    output, *pairs = (compiled(_grouped) if compiles else _grouped)(experts, hidden, *routing)
    return output, Statistics.of_pairs(*pairs)


def _grouped(experts: Any, hidden: Tensor, index: Tensor, gates: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    count, outputs = experts.num_experts, ungated_outputs(experts, hidden, index, gates)
    output = (outputs * gates[..., None].to(outputs.dtype)).sum(1).to(hidden.dtype)
    # Padding goes to an extra bucket, since selecting the other rows would make the host wait.
    bucket = index.masked_fill(~mask[:, None], count).flatten()
    outputs = outputs.masked_fill_(~mask[:, None, None], 0).flatten(0, 1)
    # A product, since atomic sums of T × K rows into E would queue. It averages, to stay in float16's range.
    members = bucket == torch.arange(count, device=bucket.device)[:, None]
    shares = (members / members.sum(1, keepdim=True).clamp(min=1)).to(outputs.dtype)
    sums = (shares @ outputs).float() / shares.amax(1, keepdim=True).float().clamp(min=1e-30)
    norm = torch.linalg.vector_norm(outputs, dim=-1, dtype=torch.float32)
    return output, bucket, gates.flatten(), norm, _largest(outputs).float(), sums


def _largest(outputs: Tensor) -> Tensor:
    return torch.maximum(outputs.amax(-1), -outputs.amin(-1))
