"""Sum the squared inputs of every matrix in a step's layers: the diagonal of XᵀX, without the rest.

Each sum has the shape [M, N + 1], for M matrices of N inputs. Its last column counts the tokens.
Letters: T tokens, K experts per token, E experts, D stream width.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from winnow.engine.backends import routed_rows
from winnow.engine.batch import Batch
from winnow.engine.experts import inner_activation
from winnow.engine.sweep import Step
from winnow.model.architecture.llama4 import is_llama4
from winnow.quantise.inputs import collecting

# What ends the key of a sum, after the name of a module in the model.
INPUTS, OUTPUTS, INNER, SAMPLED_INNER = ":inputs", ":outputs", ":inner", ":sampled_inner"
QUERY_PROJECTIONS = ("q_b_proj", "q_proj")  # of latent attention, whose queries llama.cpp multiplies by a matrix

_SAMPLED_TOKENS = 64  # of each source's first sequence, which every expert runs on


@contextmanager
def summing_squares(step: Step, batch: Batch) -> Iterator[dict[str, Tensor]]:
    """Yield the sums for one batch, filled in as the layers run. Padding counts for nothing."""
    architecture, squares = step.runner.weights.architecture, _Squares(batch)

    def is_matrix(index: int, path: str, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear) or (index in architecture.moe_layers and path == architecture.router_owner)

    with collecting(step, batch, squares, is_matrix), ExitStack() as hooks:
        for index, layer in step.layers.items():
            modules = dict(layer.named_modules(prefix=f"{architecture.stack}.{index}"))
            has_latents = any(name.endswith(".kv_b_proj") for name in modules)
            for name, module in modules.items():
                if has_latents and name.rpartition(".")[2] in QUERY_PROJECTIONS:
                    hooks.enter_context(module.register_forward_hook(partial(squares.queries, name)))
        yield squares.sums


class _Squares:
    """Sums the inputs' squares at once, since the inputs of all layers together would not fit."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self.sums = batch, dict[str, Tensor]()

    def dense(self, name: str, inputs: Tensor) -> None:
        self._add(name + INPUTS, inputs)

    def queries(self, name: str, _: nn.Module, __: object, output: Tensor) -> None:
        self._add(name + OUTPUTS, output)

    def routed(self, name: str, experts: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        batch, sums = self._batch, self.sums
        output, sums[name + INPUTS], sums[name + INNER] = _run_routed(experts, hidden, chosen, gates, batch.real)
        if batch.first == 0:
            sums[name + SAMPLED_INNER] = _run_all(experts, hidden[_sampled_rows(batch.tokens.attention_mask[0])])
        return output

    def _add(self, key: str, values: Tensor) -> None:
        squares = pad(values.flatten(0, -2).float().square(), (0, 1), value=1)
        part = squares.masked_fill_(~self._batch.mask.flatten()[:, None], 0).sum(0, keepdim=True)
        self.sums[key] = self.sums.get(key, 0) + part


def _run_routed(experts: Any, hidden: Tensor, index: Tensor, gates: Tensor, real: Tensor) -> tuple[Tensor, ...]:
    """Return the experts' output [T, D], and the sums for their inputs and for their inner activations."""
    count, output = len(experts.down_proj), torch.zeros_like(hidden, dtype=torch.float32)
    inner_width = experts.down_proj.shape[1 if experts.is_transposed else 2]
    input_sums, inner_sums = (output.new_zeros(count, width + 1) for width in (hidden.shape[1], inner_width))
    for expert, places, row_gates in routed_rows(index[real], gates[real].float(), count):
        rows, row_gates = real[places], row_gates[:, None]
        inputs = hidden[rows] * row_gates.to(hidden.dtype) if is_llama4(experts) else hidden[rows]
        inner = inner_activation(experts, expert, inputs)
        input_sums[expert], inner_sums[expert] = _summed(inputs), _summed(inner)
        outputs = _down_projected(experts, expert, inner).float()
        output.index_add_(0, rows, outputs if is_llama4(experts) else outputs * row_gates)
    return output.to(hidden.dtype), input_sums, inner_sums


def _down_projected(experts: Any, expert: int, inner: Tensor) -> Tensor:
    matrix = experts.down_proj[expert].T if experts.is_transposed else experts.down_proj[expert]
    outputs = linear(inner, matrix, experts.down_proj_bias[expert] if experts.has_bias else None)
    if not getattr(experts, "has_post_expert_norm", False):
        return outputs
    return experts._apply_post_expert_norm(outputs, torch.full((len(inner),), expert, device=inner.device))


def _run_all(experts: Any, inputs: Tensor) -> Tensor:
    return torch.stack([_summed(inner_activation(experts, e, inputs)) for e in range(len(experts.down_proj))])


def _sampled_rows(mask: Tensor) -> slice:
    """Return evenly spaced rows of one sequence, without the first if there are more: its activations are extreme."""
    length = int(mask.sum())
    return slice(min(1, length - 1), length, -(-length // _SAMPLED_TOKENS))


def _summed(rows: Tensor) -> Tensor:
    return pad(rows.float().square().sum(0), (0, 1), value=len(rows))
