"""Reorder experts' weights into the layout of a CPU's kernels, for decoding.

A product with a few rows spends most of its time reordering the weights, unless that was done beforehand. These are
the operations that torch's compiler uses for it.
"""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from winnow.errors import first_line

log = logging.getLogger(__name__)

_USUAL_ROWS = 16


def pack_experts(model: Any, experts_class: type[Any]) -> None:
    """Reorder the experts' weights in place. Only Winnow's implementation for CPUs can run the result."""
    try:
        trial = torch.ones(2, 2, dtype=model.dtype)
        packed_linear(trial, _packed(trial))
    except (AttributeError, RuntimeError) as error:
        log.info("The experts' weights stay as they are, which is slower (%s)", first_line(error))
        return
    for experts in [module for module in model.modules() if isinstance(module, experts_class)]:
        for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
            stacked = getattr(experts, name).detach()
            matrices = stacked.mT if experts.is_transposed else stacked
            delattr(experts, name)
            setattr(experts, name, nn.ParameterList(nn.Parameter(_packed(m), False) for m in matrices))


def is_packed(experts: Any) -> bool:
    return isinstance(experts.down_proj, nn.ParameterList)


def packed_linear(inputs: Tensor, matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, matrix, None, "none", [], "")


def _packed(matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), _USUAL_ROWS)
