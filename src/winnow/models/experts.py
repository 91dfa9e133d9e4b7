"""Single experts of a stock experts module, outside its routing.

In 16 bits, the weights are the left operand where their layout allows: CPU kernels then read them in place instead of
repacking them. In float32 the usual order is faster.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from winnow.models.llama4 import is_llama4


def inner_activation(experts: Any, expert: int, inputs: Tensor) -> Tensor:
    """What the expert's down projection reads: [T, D] -> [T, I]."""
    if experts.has_gate:
        return experts._apply_gate(_project(experts, "gate_up_proj", expert, inputs)).contiguous()
    return experts.act_fn(_project(experts, "up_proj", expert, inputs)).contiguous()


def expert_output(experts: Any, expert: int, inputs: Tensor) -> Tensor:
    """[T, D] -> [T, D]."""
    output = _project(experts, "down_proj", expert, inner_activation(experts, expert, inputs)).contiguous()
    if getattr(experts, "has_post_expert_norm", False):
        return experts._apply_post_expert_norm(output, torch.full((len(output),), expert, device=output.device))
    return output


def ungated(experts: Any, function: Callable[[Tensor], Tensor], inputs: Tensor, gates: Tensor) -> Tensor:
    """The result of `function`, a part of an expert, such that times the gates [T] it is what the model computes."""
    if not is_llama4(experts):
        return function(inputs)
    gates = gates[:, None]
    return function(inputs * gates.to(inputs.dtype)) / gates.clamp(min=torch.finfo(gates.dtype).tiny)


def all_outputs(experts: Any, inputs: Tensor, logits: Tensor) -> Tensor:
    """Every expert's ungated output, from inputs [T, D] and the router's logits [T, E]: [E, T, D]."""
    inputs = inputs.to(experts.down_proj.dtype)
    own_gates = enumerate(logits.T.sigmoid())  # which only Llama-4 reads
    return torch.stack([ungated(experts, partial(expert_output, experts, e), inputs, gates) for e, gates in own_gates])


def _project(experts: Any, name: str, expert: int, inputs: Tensor) -> Tensor:
    matrix = getattr(experts, name)[expert]
    if experts.is_transposed:
        output = inputs @ matrix
    else:
        output = inputs @ matrix.T if matrix.dtype == torch.float32 else (matrix @ inputs.T).T
    return output + getattr(experts, f"{name}_bias")[expert] if experts.has_bias else output
