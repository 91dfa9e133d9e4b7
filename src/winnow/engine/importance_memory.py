"""Estimate the memory and disk that the pass for an importance matrix needs. This module imports no torch."""

from winnow.engine.budget import Demand, Footprint, Machine, Needs, make_budget, stream_bytes
from winnow.model.architecture.layout import Layout

_DENSE_MATRICES = 12  # in a layer, at most: attention, the router and a shared expert


def importance_needs(layout: Layout, machine: Machine, *, tokens: int, seq_len: int) -> Needs:
    """Return the needs of an importance matrix on `tokens`. The original's layout gives a bound for a smaller model."""
    return make_budget(layout, machine, importance_demand(layout, machine.itemsize, tokens, seq_len)).needs


def importance_demand(layout: Layout, itemsize: int, tokens: int, seq_len: int) -> Demand:
    """Return what the pass requires of the layer runner.

    One batch's sums are on the device in float32, and the totals on the host in float64.
    """
    shape, stream = layout.shape, tokens * stream_bytes(layout, itemsize)
    dense = _DENSE_MATRICES * max(layout.width, shape.dense_width, shape.heads * shape.head_width)
    # An expert's inputs, and its inner activations on routed and on sampled tokens.
    layer = dense + layout.experts * (layout.width + 2 * shape.expert_width)
    totals = 8 * layout.depth * layer
    # The file has the experts' inputs twice, for the gate and the up projection.
    entries = dense + layout.experts * (2 * layout.width + shape.expert_width)
    output = 4 * (layout.depth + len(layout.mtp_layers)) * entries
    return Demand(
        tokens,
        seq_len,
        streamed=Footprint(device=4 * layer, activations=stream, save=stream + totals),
        resident=Footprint(device=4 * layout.depth * layer, save=totals),
        host_bytes=totals + output,
        output_bytes=output,
    )
