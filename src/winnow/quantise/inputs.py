"""Collect the inputs of a step's matrices inside the forward pass, dense ones and experts alike.

GPTQ adds them up to XᵀX (`hessians`), and the importance matrix only to its diagonal (`llama_cpp.squares`).
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from winnow.engine.backends import intercept
from winnow.engine.batch import Batch
from winnow.engine.sweep import Step


class Collector(Protocol):
    """A collector takes what one batch gives the matrices. Each is named by its module's path in the model."""

    def dense(self, name: str, inputs: Tensor) -> None:
        """Take a matrix's inputs [..., C], which have a row for each position of the batch, padding included."""

    def routed(self, name: str, experts: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        """Take the experts' inputs [T, D] and their routing [T, K], and return what is to be their output."""


@contextmanager
def collecting(
    step: Step, batch: Batch, collector: Collector, is_wanted: Callable[[int, str, nn.Module], bool]
) -> Iterator[None]:
    """Give the collector the inputs of the experts, and of the modules that are wanted, by layer and path in it."""
    architecture, names = step.runner.weights.architecture, dict[nn.Module, str]()

    def before(name: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if arguments[0].shape[:-1].numel() == batch.mask.numel():  # else it is rounded without data
            collector.dense(name, arguments[0])

    def run_experts(experts: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        return collector.routed(names[experts], experts, hidden, chosen, gates)

    with ExitStack() as hooks:
        for index, layer in step.layers.items():
            for path, module in layer.named_modules():
                name = names[module] = f"{architecture.stack}.{index}.{path}"
                if is_wanted(index, path, module):
                    hooks.enter_context(module.register_forward_pre_hook(partial(before, name)))
                if index in architecture.moe_layers and path == architecture.experts_path:
                    hooks.enter_context(intercept(module, run_experts))
        yield
