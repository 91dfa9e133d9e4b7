"""Show each product with a layer's matrices to a listener, so that it can hook the gradient of its outputs.

Letters: T tokens, K experts per token, R rows, C columns.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from winnow.engine.backends import intercept
from winnow.engine.experts import sorted_outputs, ungated
from winnow.engine.runner import LayerRunner


class Product(NamedTuple):
    path: str  # of the matrix, or of the experts' stack, in its layer
    weights: Tensor  # [R, C], or [experts, R, C]
    bias: Tensor | None
    inputs: Tensor  # [T, C]
    outputs: Tensor  # [..., R], with the bias
    experts: Tensor | None = None  # [T], that each row went through

    @classmethod
    def of_linear(cls, path: str, module: Any, arguments: tuple[Tensor, ...], outputs: Tensor) -> "Product":
        return cls(path, module.weight, module.bias, arguments[0].flatten(0, -2), outputs)


Listener = Callable[[Product], object]


@contextmanager
def watching_products(runner: LayerRunner, index: int, layer: nn.Module, listener: Listener) -> Iterator[None]:
    """Within the block, show the listener those of the layer's products that will get a gradient."""

    def after_linear(path: str, module: nn.Module, arguments: tuple[Tensor, ...], outputs: Tensor) -> None:
        if outputs.requires_grad:
            listener(Product.of_linear(f"{path}.weight", module, arguments, outputs))

    architecture = runner.weights.architecture
    with ExitStack() as hooks:
        for path, module in layer.named_modules():
            if type(module) is nn.Linear:  # a subclass may apply its weights otherwise
                hooks.enter_context(module.register_forward_hook(partial(after_linear, path)))
        if index in architecture.moe_layers:
            run = partial(_run_experts, architecture.experts_path, listener)
            hooks.enter_context(intercept(runner.experts_of(layer), run))
        yield


def _run_experts(path: str, listener: Listener, experts: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
    ids, order = chosen.flatten().sort(stable=True)

    def watch(name: str, inputs: Tensor, outputs: Tensor) -> None:
        stack, bias = getattr(experts, name), getattr(experts, f"{name}_bias") if experts.has_bias else None
        listener(Product(f"{path}.{name}", stack.mT if experts.is_transposed else stack, bias, inputs, outputs, ids))

    inputs = hidden.index_select(0, order // chosen.shape[1])
    outputs = ungated(experts, partial(sorted_outputs, experts, ids, watch=watch), inputs, gates.flatten()[order])
    outputs = outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape)
    return (outputs * gates[..., None]).sum(1).to(hidden.dtype)
