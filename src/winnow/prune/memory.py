"""Estimate the memory and disk that observing, planning, refitting and writing take. This module imports no torch."""

from winnow.engine.budget import (
    Budget,
    Demand,
    Footprint,
    Machine,
    Needs,
    conversion_bytes,
    make_budget,
    transfer_bytes,
)
from winnow.model.architecture.layout import Layout

CHECKING_SHARE = 1 / 8  # of a refit's sequences; they choose the ridge strength, and the fit never sees them

_PLANNING_CHUNK_TOKENS = 16, 1024  # the fewest that every expert runs on at once, and enough to keep a device busy


def observation_budget(
    layout: Layout, machine: Machine, *, tokens: int, seq_len: int, probe_tokens: int, sources: int
) -> Budget:
    """Return the budget of one job that observes `tokens` in all, with a probe of `probe_tokens` for each source."""
    layers, statistics = len(layout.moe_layers), 8 * layout.experts * (layout.width + 6)
    # What one layer sees of one source.
    seen = min(probe_tokens, tokens) * _probe_bytes(layout, machine.itemsize) + statistics
    demand = Demand(
        tokens,
        seq_len,
        # A layer's result is joined from its batches' pieces, which makes one more.
        streamed=Footprint(device=(sources + 1) * seen),
        resident=Footprint(device=(layers + 1) * seen + layers * statistics, save=layers * seen),
        host_bytes=layers * seen,
        output_bytes=sources * layers * seen,
        draft_bytes=sources * layers * seen,
    )
    return make_budget(layout, machine, demand)


def planning_needs(layout: Layout, machine: Machine, *, probe_tokens: int) -> Needs:
    """Return the needs of a method that runs every expert on the probe. `probe_tokens` counts all sources."""
    parts, size, experts = layout.parts, machine.itemsize, layout.experts
    probe = probe_tokens * _probe_bytes(layout, size)
    # The Gram matrix of each token's expert outputs, and about as much for the routings that are tried on it.
    gram = 2 * probe_tokens * experts * experts * 4
    taken = (parts.embeddings + parts.largest_layer) * size + conversion_bytes(layout, machine) + probe + gram
    outputs = experts * layout.width * (2 * size + 4)  # of a token: one by one, stacked, and in float32
    least, ample = (taken + min(tokens, probe_tokens) * outputs for tokens in _PLANNING_CHUNK_TOKENS)
    host = 2 * probe + transfer_bytes(layout, machine)
    return Needs(max(least, min(ample, machine.device_bytes)), host, 0, least, is_resident=False)


def refit_budget(layout: Layout, machine: Machine, *, tokens: int, seq_len: int, kept: int) -> Budget:
    """Return the budget of a refit that keeps `kept` experts a layer. It visits each layer once, so none stays."""
    down = kept * layout.width * layout.shape.expert_width
    demand = Demand(
        tokens,
        seq_len,
        streamed=refit_footprint(layout, machine.itemsize, kept, tokens),
        # A layer's result, while it is written. A quantised one is encoded on the device, an expert at a time.
        host_bytes=down * 4 / kept if layout.quantisation else down * layout.itemsize,
        output_bytes=len(layout.moe_layers) * down * (4 if layout.quantisation else machine.itemsize),
        streams=2,
    )
    return make_budget(layout, machine, demand)


def refit_footprint(layout: Layout, itemsize: int, kept: int, tokens: int) -> Footprint:
    """Return what fitting one layer keeps beside the original's layer and the two models' streams."""
    shape, down = layout.shape, kept * layout.width * layout.shape.expert_width
    down_size = 4 if layout.quantisation else layout.itemsize  # as stored, or decoded
    error, inputs = 4 * layout.width, layout.width * itemsize  # the error is in float32
    features = shape.top_k * shape.expert_width * (2 if itemsize == 2 and layout.dtype != "float16" else 4)
    # The solver keeps a second copy of the checking tokens' error. The inputs are gone by then, but where the stream is
    # not linear in the experts' output, the fitting tokens' inputs and features are stored beside the error.
    stored = error + max(features + CHECKING_SHARE * error, (1 - CHECKING_SHARE) * (inputs + features))
    routing = shape.top_k * (3 * 8 + 2 * 4)  # each pair's expert, place in order and row, and its gate twice
    # The down projections, their change and the best change so far, in float32; and a Gram matrix for each expert.
    solver = down * (down_size + 2 * 4) + 4 * kept * shape.expert_width**2
    planned = layout.parts.largest_layer * itemsize - (layout.experts - kept) * layout.parts.expert * itemsize
    planned += down * down_size if down_size != itemsize else 0
    # An expert may get twice its share of the tokens, whose inputs and inner activations are gathered at once.
    gathered = min(1, 2 * shape.top_k / kept) * tokens * (layout.width + 3 * shape.expert_width) * 4
    # The solver takes the place of the layer, which is dropped before it starts.
    beside_layer = max(0, max(solver, planned) - layout.parts.largest_layer * itemsize) + gathered + tokens * routing
    return Footprint(beside_layer, tokens * stored, hot=tokens * (1 + CHECKING_SHARE) * error)


def writing_needs(layout: Layout, *, experts: int | None = None) -> Needs:
    """Return the needs of writing a checkpoint with `experts` in each layer, or else with as many as the original."""
    size_bytes = layout.bytes_with(experts or layout.experts)
    # One tensor is read, made anew in float32 and encoded. The largest holds experts or the vocabulary.
    host = 2 * 4 * max(layout.parts.largest_tensor, layout.vocabulary * layout.width)
    return Needs(0, host, size_bytes, 0, is_resident=False, output_bytes=size_bytes)


def _probe_bytes(layout: Layout, itemsize: int) -> int:
    """Return the size of one token in one layer's probe: its input, its logits and two numbers."""
    return layout.width * itemsize + 4 * (layout.experts + 2)
