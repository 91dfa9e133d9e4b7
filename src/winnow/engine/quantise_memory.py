"""Estimate the device memory, host memory and disk that quantising needs. This module imports no torch.

Letters: D stream width, I expert width.
"""

import math
from dataclasses import replace

from winnow.engine.budget import Demand, Footprint, Machine, Needs, make_budget, stream_bytes
from winnow.engine.memory import refit_demand
from winnow.model.architecture.layout import Layout

GATHERED_ROWS = 8192  # of one expert's inputs, at once

_MOST_SOLVER_BYTES = 2**31
_BITS = {"fp8": 8.1, "int4": 4.5, "nvfp4": 4.5}  # a weight, with its share of the scales
# GPTQ holds this many float32 copies of a matrix, and of its inputs' XᵀX.
_MATRIX_COPIES, _HESSIAN_COPIES = 7, 4


def experts_at_once(layout: Layout) -> int:
    """Return how many experts are rounded together: as many as take the memory of a layer, up to a limit."""
    room = min(_MOST_SOLVER_BYTES, 4 * layout.parts.largest_layer)
    return max(1, min(layout.experts, room // _expert_solver_bytes(layout)))


def quantise_needs(
    layout: Layout, machine: Machine, *, format: str, kept: int, tokens: int, seq_len: int, against_original: bool
) -> Needs:
    """Return the needs of quantising the original of that layout, once it is cut to `kept` experts in each layer."""
    smaller = _with_experts(layout, kept)
    demand = quantise_demand(smaller, machine.itemsize, format, tokens, seq_len, layout if against_original else None)
    if format != "fp8":
        return make_budget(smaller, machine, demand).needs
    device, output = math.ceil(demand.streamed.device), math.ceil(demand.output_bytes)
    return Needs(device, math.ceil(demand.host_bytes), output, device, is_resident=False, output_bytes=output)


def quantise_demand(
    layout: Layout, itemsize: int, format: str, tokens: int, seq_len: int, original: Layout | None = None
) -> Demand:
    """Return what quantising a checkpoint of that layout requires of the layer runner."""
    parts, shape = layout.parts, layout.shape
    routed = layout.experts * parts.expert * (len(layout.moe_layers) + len(layout.mtp_layers))
    # Attention may not take the format, so all but the experts is counted as it is.
    output = routed * _BITS[format] / 8 + (layout.parameters - routed) * (4 if layout.dtype == "float32" else 2)
    host = parts.largest_layer * _BITS[format] / 8 + 4 * max(parts.largest_tensor, layout.vocabulary * layout.width)
    widest = max(shape.width, shape.dense_width, shape.heads * shape.head_width)
    experts = experts_at_once(layout) * _expert_solver_bytes(layout)
    if format == "fp8":
        rounding = max(experts, 4 * _MATRIX_COPIES * widest * shape.width)
        return Demand(0, seq_len, Footprint(rounding), None, host, output)
    hessians = 4 * (4 * shape.width**2 + shape.dense_width**2 + (shape.heads * shape.head_width) ** 2)
    dense = 4 * (_MATRIX_COPIES * widest * shape.width + _HESSIAN_COPIES * widest**2)
    gathered = min(tokens, GATHERED_ROWS) * (2 * shape.width + 4 * shape.expert_width) * 4
    routing = tokens * shape.top_k * (3 * 8 + 3 * 4)
    stream, inputs = tokens * stream_bytes(layout, itemsize), tokens * shape.width * itemsize
    footprint = Footprint(max(hessians + dense, experts + gathered) + routing, stream + inputs, save=stream)
    if original:  # a refit, with the original's layer or the solver beside the layer that is rounded
        refit = refit_demand(layout, itemsize, layout.experts, tokens, seq_len).streamed
        beside = original.parts.largest_layer * itemsize + refit.device + routing
        footprint = Footprint(max(footprint.device, beside), refit.activations + stream + inputs, refit.save, refit.hot)
        footprint = replace(footprint, device=footprint.device + original.parts.embeddings * itemsize)
    return Demand(tokens, seq_len, footprint, None, host, output)


def _expert_solver_bytes(layout: Layout) -> int:
    width, inner = layout.width, layout.shape.expert_width
    return 4 * (_MATRIX_COPIES * 2 * inner * width + _HESSIAN_COPIES * max(width, inner) ** 2)


def _with_experts(layout: Layout, kept: int) -> Layout:
    parts, removed = layout.parts, (layout.experts - kept) * layout.parts.expert
    smaller = replace(
        parts,
        layers=parts.layers - removed * len(layout.moe_layers),
        largest_layer=parts.largest_layer - removed,
    )
    parameters = layout.parameters - removed * (len(layout.moe_layers) + len(layout.mtp_layers))
    changes = {"experts": kept, "parameters": parameters, "parts": smaller}
    return layout.model_copy(update=changes | {"shape": replace(layout.shape, experts=kept)})
