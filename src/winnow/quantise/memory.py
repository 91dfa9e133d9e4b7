"""Estimate the memory and disk that quantising and an importance matrix take. This module imports no torch."""

import math
from dataclasses import replace

from winnow.engine.budget import Budget, Demand, Footprint, Machine, Needs, bytes_per_token, make_budget, stream_bytes
from winnow.model.architecture.layout import Layout
from winnow.prune.memory import CHECKING_SHARE

SENSITIVITY_HEAD_TOKENS = 256  # whose logits are held at once
DISTIL_STEPS = 24

_LEAST_GATHERED_ROWS = 16
_BACKWARD_TOKENS = 512  # in a batch, at most
_BACKWARD_PASSES = 20  # forward passes whose memory it may take, as with Kimi's linear attention in plain torch
_CPU_SOLVER_BYTES = 2**31
_SOLVER_SHARE = 0.5  # of what an accelerator has left beside a layer, the next, and the original's
_DENSE_MATRICES = 12  # in a layer, at most: attention, the router and a shared expert
# GPTQ holds this many float32 copies of a matrix, and of its inputs' XᵀX.
_MATRIX_COPIES, _HESSIAN_COPIES = 7, 4
_GATE_UP_COPIES = 6  # of both together, which only the codecs with a lighter search round at once


def gathered_rows(width: int) -> int:
    """Return how many of each expert's inputs are added to its XᵀX at once. They take less room than rounding does."""
    return max(_LEAST_GATHERED_ROWS, width // 4)


def experts_at_once(layout: Layout, machine: Machine) -> int:
    """Return how many experts are rounded together.

    An accelerator waits for the launches of each batch, so it takes as many as fit. A CPU gains nothing from many.
    """
    layer = layout.parts.largest_layer
    spare = machine.device_bytes - (3 * layer + layout.parts.embeddings) * machine.itemsize
    room = min(_CPU_SOLVER_BYTES, 4 * layer) if machine.on_cpu else _SOLVER_SHARE * spare
    batches = math.ceil(layout.experts / max(1, room // _expert_solver_bytes(layout)))
    return math.ceil(layout.experts / batches)


def expert_batches(layout: Layout, machine: Machine) -> list[range]:
    count, step = layout.experts, experts_at_once(layout, machine)
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def quantise_needs(
    layout: Layout,
    machine: Machine,
    bits: float,
    reads_data: bool,
    *,
    kept: int,
    tokens: int,
    seq_len: int,
    against_original: bool,
) -> Needs:
    """Return the needs of quantising the original of that layout, once it is cut to `kept` experts in each layer.

    `bits` are those of a weight, with its share of the scales. Without `reads_data`, there is no sweep.
    """
    smaller, original = _with_experts(layout, kept), layout if against_original else None
    # A fused tensor of the kept experts is put together on the host.
    joined = smaller.parts.largest_tensor * layout.itemsize if kept < layout.experts else 0
    if reads_data:
        needs = gptq_budget(smaller, machine, tokens=tokens, seq_len=seq_len, bits=bits, original=original).needs
        return replace(needs, host_bytes=needs.host_bytes + joined)
    experts = experts_at_once(smaller, machine) * _expert_solver_bytes(smaller)
    device = max(experts, 4 * _MATRIX_COPIES * _widest(smaller) * smaller.width)
    host, output = map(math.ceil, _writing_bytes(smaller, bits))
    return Needs(device, host + joined, output, device, is_resident=False, output_bytes=output)


def gptq_budget(
    layout: Layout, machine: Machine, *, tokens: int, seq_len: int, bits: float, original: Layout | None = None
) -> Budget:
    """Return the budget of rounding a checkpoint of that layout by GPTQ, beside its unrounded stream.

    That stream is the checkpoint's own, or that of another model with the layout `original`.
    """
    shape, size, widest = layout.shape, machine.itemsize, _widest(layout)
    hessians = 4 * (4 * shape.width**2 + shape.dense_width**2 + (shape.heads * shape.head_width) ** 2)
    dense = 4 * (_MATRIX_COPIES * widest * shape.width + _HESSIAN_COPIES * widest**2)
    experts = experts_at_once(layout, machine) * _expert_solver_bytes(layout)
    routing, moved = tokens * shape.top_k * (3 * 8 + 6 * 4), layout.experts * shape.width * shape.expert_width * size
    device = max(hessians + dense, experts + moved) + routing
    if original:  # its layer is dropped before the checkpoint's is needed, which may have been read ahead
        device = max(device, original.parts.largest_layer * size) + original.parts.embeddings * size
    # The experts' inputs, the stream's errors, two trials on the checking tokens, and the down projections' XᵀX.
    by_token = 2 * shape.width * size + 2 * CHECKING_SHARE * stream_bytes(layout, size)
    footprint = Footprint(device, tokens * by_token + 4 * layout.experts * shape.expert_width**2)
    host, output = _writing_bytes(layout, bits)
    demand = Demand(tokens, seq_len, footprint, host_bytes=host, output_bytes=output, streams=2)
    return make_budget(layout, machine, demand)


def sensitivity_budget(layout: Layout, machine: Machine, *, tokens: int, seq_len: int) -> Budget:
    """Return the budget of a forward pass that keeps every layer's input, and of the pass back."""
    return _backward_budget(layout, machine, tokens, seq_len)


def _backward_budget(
    layout: Layout, machine: Machine, tokens: int, seq_len: int, device: int = 0, host: int = 0
) -> Budget:
    size, batch = machine.itemsize, min(machine.batch_tokens or _BACKWARD_TOKENS, _BACKWARD_TOKENS, tokens)
    passes = _BACKWARD_PASSES * max(batch, seq_len) * bytes_per_token(layout.shape, size, seq_len, is_grouped=True)
    head = layout.vocabulary * (layout.width * size + 5 * 4 * SENSITIVITY_HEAD_TOKENS)
    footprint = Footprint(passes + head + device, (layout.depth + 1) * tokens * stream_bytes(layout, size))
    demand = Demand(tokens, seq_len, footprint, host_bytes=host, is_saved=False)
    return make_budget(layout, replace(machine, batch_tokens=batch), demand)


def decoded_at_once(on_cpu: bool) -> int:
    """Return how many weights of a stack are decoded together: on a CPU, as many as stay in its cache."""
    return 2**19 if on_cpu else 2**26


def distil_budget(layout: Layout, machine: Machine, *, tokens: int, seq_len: int) -> Budget:
    """Return the budget of one step of distillation: a sensitivity's, with room to decode in and for the factors."""
    decoding = (
        3 * 4 * max(min(decoded_at_once(machine.on_cpu), layout.parts.largest_layer), layout.width * _widest(layout))
    )
    rows = layout.experts * (2 * layout.shape.expert_width + layout.width) + _DENSE_MATRICES * _widest(layout)
    device = decoding + 2 * 4 * rows + layout.parts.embeddings * machine.itemsize  # the original's, too
    # The host has the logs, the factors, their gradient, Adam's two moments and its working copy.
    return _backward_budget(layout, machine, tokens, seq_len, device, 6 * 4 * layout.depth * rows)


def importance_budget(layout: Layout, machine: Machine, *, tokens: int, seq_len: int) -> Budget:
    """Return the budget of an importance matrix. The original's layout gives a bound for a smaller model.

    One batch's sums are on the device in float32, and the totals on the host in float64.
    """
    dense, inner = _DENSE_MATRICES * _widest(layout), layout.shape.expert_width
    # An expert's inputs, and its inner activations on routed and on sampled tokens.
    layer = dense + layout.experts * (layout.width + 2 * inner)
    totals = 8 * layout.depth * layer
    # The file has the experts' inputs twice, for the gate and the up projection.
    output = 4 * (layout.depth + len(layout.mtp_layers)) * (dense + layout.experts * (2 * layout.width + inner))
    demand = Demand(
        tokens,
        seq_len,
        streamed=Footprint(device=4 * layer, save=totals),
        resident=Footprint(device=4 * layout.depth * layer, save=totals),
        host_bytes=totals + output,
        output_bytes=output,
    )
    return make_budget(layout, machine, demand)


def _writing_bytes(layout: Layout, bits: float) -> tuple[float, float]:
    """Return the host memory that writing takes, and the checkpoint's size."""
    parts = layout.parts
    routed = layout.experts * parts.expert * (len(layout.moe_layers) + len(layout.mtp_layers))
    # Attention may not take the format, so all but the experts is counted as it is.
    output = routed * bits / 8 + (layout.parameters - routed) * (4 if layout.dtype == "float32" else 2)
    return parts.largest_layer * bits / 8 + 4 * max(parts.largest_tensor, layout.vocabulary * layout.width), output


def _widest(layout: Layout) -> int:
    """Return the most inputs that a dense matrix has."""
    return max(layout.width, layout.shape.dense_width, layout.shape.heads * layout.shape.head_width)


def _expert_solver_bytes(layout: Layout) -> int:
    width, inner = layout.width, layout.shape.expert_width
    return 4 * (_GATE_UP_COPIES * 2 * inner * width + _HESSIAN_COPIES * max(width, inner) ** 2)


def _with_experts(layout: Layout, kept: int) -> Layout:
    parts, removed = layout.parts, (layout.experts - kept) * layout.parts.expert
    smaller = replace(
        parts,
        layers=parts.layers - removed * len(layout.moe_layers),
        largest_layer=parts.largest_layer - removed,
    )
    changes = {"experts": kept, "parameters": layout.parameters_with(kept), "parts": smaller}
    return layout.model_copy(update=changes | {"shape": replace(layout.shape, experts=kept)})
