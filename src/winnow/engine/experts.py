"""Run single experts of a stock experts module, outside its routing."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from winnow.errors import first_line
from winnow.model.architecture.llama4 import is_llama4

log = logging.getLogger(__name__)

Project = Callable[[str, Tensor], Tensor]  # a projection's name and its inputs

# A CPU's 16-bit kernels repack their right operand. Up to this many rows, the inputs are the cheaper one to repack.
_FEW_ROWS = 256


_USUAL_ROWS = 16


def inner_activation(experts: Any, expert: int, inputs: Tensor) -> Tensor:
    """Return what the expert's down projection reads: [T, D] -> [T, I]."""
    return _inner(experts, partial(_project, experts, expert), inputs).contiguous()


def inner_activations(experts: Any, ids: Tensor, inputs: Tensor) -> Tensor:
    """Return that of several experts, each on as many rows of its own: [B, T, D] -> [B, T, I]."""

    def project(name: str, rows: Tensor) -> Tensor:
        return _project_together(experts, ids, name, rows).flatten(0, 1)

    return _inner(experts, project, inputs).unflatten(0, inputs.shape[:2])


def expert_output(experts: Any, expert: int, inputs: Tensor) -> Tensor:
    """Return one expert's output: [T, D] -> [T, D]."""
    ids = torch.full((len(inputs),), expert, device=inputs.device)
    return _output(experts, partial(_project, experts, expert), ids, inputs)


def sorted_outputs(
    experts: Any, ids: Tensor, inputs: Tensor, watch: Callable[[str, Tensor, Tensor], object] = lambda *_: None
) -> Tensor:
    """Run each row [T, D] through the expert that the ascending `ids` [T] name.

    A CPU's products go expert by expert. An accelerator's are padded into one, since it waits for each launch.
    `watch` sees each projection's name, inputs and outputs.
    """
    used, counts = (tensor.tolist() for tensor in ids.unique_consecutive(return_counts=True))

    def project(name: str, rows: Tensor) -> Tensor:
        if rows.is_cpu:
            parts = zip(used, rows.split(counts), strict=True)
            outputs = torch.cat([_project(experts, expert, name, part) for expert, part in parts])
        else:
            places = ids, torch.arange(len(ids), device=ids.device) - torch.searchsorted(ids, ids)
            padded = rows.new_zeros(len(experts.down_proj), max(counts), rows.shape[1]).index_put_(places, rows)
            outputs = _project_together(experts, slice(None), name, padded)[places]
        watch(name, rows, outputs)
        return outputs

    return _output(experts, project, ids, inputs)


def ungated(experts: Any, function: Callable[[Tensor], Tensor], inputs: Tensor, gates: Tensor) -> Tensor:
    """Run `function`, a part of an expert, so that its result times the gates [..., T] is what the model computes."""
    if not is_llama4(experts):
        return function(inputs)
    gates = gates[..., None]
    return function(inputs * gates.to(inputs.dtype)) / gates.clamp(min=torch.finfo(gates.dtype).tiny)


def all_outputs(experts: Any, inputs: Tensor, logits: Tensor) -> Tensor:
    """Return every expert's ungated output, from inputs [T, D] and the router's logits [T, E]: [E, T, D]."""
    inputs = inputs.to(experts.down_proj.dtype)
    expert_gates = enumerate(logits.T.sigmoid())  # which only Llama-4 reads
    return torch.stack(
        [ungated(experts, partial(expert_output, experts, e), inputs, gates) for e, gates in expert_gates]
    )


def _inner(experts: Any, project: Project, inputs: Tensor) -> Tensor:
    if experts.has_gate:
        return experts._apply_gate(project("gate_up_proj", inputs))
    return experts.act_fn(project("up_proj", inputs))


def _output(experts: Any, project: Project, ids: Tensor, inputs: Tensor) -> Tensor:
    output = project("down_proj", _inner(experts, project, inputs))
    return experts._apply_post_expert_norm(output, ids) if getattr(experts, "has_post_expert_norm", False) else output


def _project(experts: Any, expert: int, name: str, inputs: Tensor) -> Tensor:
    matrix = getattr(experts, name)[expert]
    if matrix.is_mkldnn:
        output = packed_linear(inputs, matrix)
    elif experts.is_transposed:
        output = inputs @ matrix
    elif matrix.dtype != torch.float32 and len(inputs) <= _FEW_ROWS and name != "down_proj":
        output = (matrix @ inputs.T).T  # the down projection reads this in place; its output would need a copy
    else:
        output = inputs @ matrix.T
    return output + getattr(experts, f"{name}_bias")[expert] if experts.has_bias else output


def _project_together(experts: Any, ids: Tensor | slice, name: str, inputs: Tensor) -> Tensor:
    """Run several experts, each on as many rows of its own: [B, T, C] -> [B, T, R]."""
    matrices = getattr(experts, name)[ids]
    output = inputs @ (matrices if experts.is_transposed else matrices.mT)
    return output + getattr(experts, f"{name}_bias")[ids, None] if experts.has_bias else output


def pack_experts(model: Any, experts_class: type[Any]) -> None:
    """Reorder the experts' weights in place. Only Winnow's implementation for CPUs can run the result.

    A product with a few rows, as in decoding, spends most of its time reordering the weights into the layout of a CPU's
    kernels, unless that was done beforehand. These are the operations that torch's compiler uses for it.
    """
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
