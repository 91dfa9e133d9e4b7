"""Watch decoder layers inside the forward pass, with the routing that the model really used."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.functional import linear

from winnow.engine.backends import intercept
from winnow.model.architecture.derive import Architecture
from winnow.model.tensors.transfer import to_device
from winnow.prune.observe.measure import Measure
from winnow.prune.observe.probe import Probe
from winnow.prune.observe.statistics import Statistics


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
