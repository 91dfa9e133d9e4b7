"""Take a gradient back through a model's decoder layers, with one layer loaded at a time.

A sweep keeps every layer's input. Then each layer, from the last, is loaded and run again, and its input's gradient is
handed to the one before. No weight gets a gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from winnow.data.tokens import Tokens
from winnow.engine.batch import Batch
from winnow.engine.budget import Budget
from winnow.engine.runner import LayerRunner
from winnow.engine.sweep import sweep
from winnow.progress import progress


def backward_sweep(
    runner: LayerRunner,
    tokens: Tokens,
    budget: Callable[..., Budget],
    description: str | None,
    final_gradient: Callable[[Batch], Tensor],
    watch: Callable[[int, nn.Module], AbstractContextManager[object]],
    build: Callable[[int], nn.Module] | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Run both passes, and yield each batch's input to the first layer with its gradient.

    `final_gradient` gives that of a batch's stream after the last layer. `watch` hooks a layer, given with its index,
    for the way back. `build` makes the layers, unless they are the checkpoint's. The budget must keep none resident.
    """
    inputs: list[Sequence[Batch]] = []
    for step in sweep(runner, [tokens], budget, description):
        inputs.append(list(step.batches))
        if build:
            step.use(build(step.index))
        step.advance()
    gradients = [runner.offload.put(final_gradient(batch)) for batch in step.batches]
    del step
    with progress(description and f"{description}, backwards", runner.depth * len(tokens)) as bar:
        for index in reversed(range(runner.depth)):
            traced = _Traced((build or runner.build_layer)(index))
            with watch(index, traced.layer):
                for place, batch in enumerate(inputs.pop()):
                    traced.gradient = gradients[place].copy_to(runner.compute.device)
                    runner.through({index: traced}, batch)
                    gradients[place] = runner.offload.put(traced.gradient)
                    bar.update(len(batch.ids))
                    if not index:
                        yield traced.stream.detach(), traced.gradient
            del traced
    runner.offload.wait()


def input_gradient(inputs: Tensor, outputs: Tensor, gradient: Tensor) -> Tensor:
    """Take the outputs' gradient back to the inputs, in this thread, which has been prepared for the job's device."""
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(outputs, inputs, gradient.to(outputs.dtype))[0]


class _Traced(nn.Module):
    """Runs a layer forwards and backwards, which turns `gradient` from that of its output into that of `stream`."""

    gradient: Tensor

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    @torch.enable_grad()
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.stream = hidden_states.detach().requires_grad_()
        result = self.layer(self.stream.clone(), *args, **kwargs)  # a layer may write to its input
        output = result[0] if isinstance(result, tuple) else result
        self.gradient = input_gradient(self.stream, output, self.gradient)
        return tree_map_only(Tensor, Tensor.detach, result)
