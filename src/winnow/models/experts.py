"""Single experts of a stock experts module, outside its routing.

The weights are always the left operand: CPU kernels then read them in place instead of repacking them.
"""

from typing import Any

import torch
from torch import Tensor


def inner_activation(experts: Any, expert: int, inputs: Tensor) -> Tensor:
    """What the expert's down projection reads: [T, D] -> [T, I]."""
    gate, up = (experts.gate_up_proj[expert] @ inputs.T).chunk(2)
    return (experts.act_fn(gate) * up).T.contiguous()


def expert_output(experts: Any, expert: int, inputs: Tensor) -> Tensor:
    """[T, D] -> [T, D], before the gate."""
    return (experts.down_proj[expert] @ inner_activation(experts, expert, inputs).T).T.contiguous()


def all_outputs(experts: Any, inputs: Tensor) -> Tensor:
    """[T, D] -> [E, T, D]."""
    inputs = inputs.to(experts.down_proj.dtype)
    return torch.stack([expert_output(experts, expert, inputs) for expert in range(len(experts.down_proj))])
