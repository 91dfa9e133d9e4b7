"""Estimate the device memory, host memory and disk that each stage needs. This module imports no torch.

Letters: D stream width, E experts, K experts per token, I expert width.
"""

import math

from winnow.engine.budget import (
    Demand,
    Footprint,
    Machine,
    Needs,
    conversion_bytes,
    make_budget,
    stream_bytes,
    transfer_bytes,
)
from winnow.engine.forward_pass import bytes_per_token
from winnow.model.architecture.layout import Layout

__all__ = [
    "CHECKING_SHARE",
    "HEAD_TOKENS",
    "Machine",
    "Needs",
    "cache_bytes",
    "fidelity_demand",
    "fidelity_needs",
    "generation_needs",
    "observation_demand",
    "observation_needs",
    "planning_needs",
    "refit_demand",
    "refit_needs",
    "writing_needs",
]

HEAD_TOKENS = 256  # logits are a vocabulary wide, so fidelity makes them a few tokens at a time
CHECKING_SHARE = 1 / 8  # of a refit's sequences; they choose the ridge strength, and the fit never sees them

_PLANNING_CHUNK_TOKENS = 16, 1024  # the fewest that every expert runs on at once, and enough to keep a device busy
_ANSWER_TOKENS, _ANSWERS = 2048, 256  # a prompt with its answer, and how many of them keep a device busy


def observation_needs(
    layout: Layout, machine: Machine, *, tokens: int, seq_len: int, probe_tokens: int, sources: int
) -> Needs:
    """Return the needs of one job that observes `tokens` in all, with a probe of `probe_tokens` for each source."""
    demand = observation_demand(layout, machine.itemsize, tokens, seq_len, probe_tokens, sources)
    return make_budget(layout, machine, demand).needs


def refit_needs(layout: Layout, machine: Machine, *, kept: int, tokens: int, seq_len: int) -> Needs:
    """Return the needs of a refit on `tokens`, for a plan that keeps `kept` experts in each layer."""
    return make_budget(layout, machine, refit_demand(layout, machine.itemsize, kept, tokens, seq_len)).needs


def fidelity_needs(layout: Layout, machine: Machine, *, tokens: int, seq_len: int) -> Needs:
    """Return the needs of measuring fidelity on `tokens`. The original's layout gives a bound for any smaller model."""
    return make_budget(layout, machine, fidelity_demand(layout, machine.itemsize, tokens, seq_len)).needs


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


def generation_needs(layout: Layout, machine: Machine, *, experts: int) -> Needs:
    """Return the needs of generating in process with `experts` in each layer.

    `machine.device_bytes` is that of all the job's devices together. If `is_resident` is false, the model can't run.
    """
    parts, shape, size = layout.parts, layout.shape, machine.itemsize
    expert_layers = len(layout.moe_layers) + len(layout.mtp_layers)
    weights = (layout.parameters - (layout.experts - experts) * parts.expert * expert_layers) * size
    cache = _ANSWER_TOKENS * cache_bytes(layout, size)
    forward = math.ceil(_ANSWER_TOKENS * bytes_per_token(shape, size, _ANSWER_TOKENS, not machine.on_cpu))
    least, ample = (weights + forward + answers * cache for answers in (1, _ANSWERS))
    host = 2 * parts.largest_layer * size  # a model passes through host memory about a layer at a time
    return Needs(max(least, min(ample, machine.device_bytes)), host, 0, least, least <= machine.device_bytes)


def cache_bytes(layout: Layout, itemsize: int) -> int:
    """Return one token's keys and values. Sliding, linear and latent attention may store less."""
    return 2 * layout.depth * layout.shape.kv_heads * layout.shape.head_width * itemsize


def writing_needs(layout: Layout, *, experts: int | None = None) -> Needs:
    """Return the needs of writing a checkpoint with `experts` in each layer, or else with as many as the original."""
    size_bytes = layout.size_bytes - (layout.experts - (experts or layout.experts)) * layout.expert_bytes
    # One tensor is read, made anew in float32 and encoded. The largest holds experts or the vocabulary.
    host = 2 * 4 * max(layout.parts.largest_tensor, layout.vocabulary * layout.width)
    return Needs(0, host, size_bytes, 0, is_resident=False, output_bytes=size_bytes)


def observation_demand(
    layout: Layout, itemsize: int, tokens: int, seq_len: int, probe_tokens: int, sources: int
) -> Demand:
    """Return what observation requires of the layer runner.

    With all layers loaded, each batch passes through the whole model and no activations are stored.
    """
    layers, stream = len(layout.moe_layers), tokens * stream_bytes(layout, itemsize)
    statistics = 8 * layout.experts * (layout.width + 6)
    seen = min(probe_tokens, tokens) * _probe_bytes(layout, itemsize) + statistics  # by one layer, of one source
    return Demand(
        tokens,
        seq_len,
        # A layer's result is joined from its batches' pieces, which makes one more.
        streamed=Footprint(device=(sources + 1) * seen, activations=stream, save=stream),
        resident=Footprint(device=(layers + 1) * seen + layers * statistics, save=layers * seen),
        host_bytes=layers * seen,
        output_bytes=sources * layers * seen,
        draft_bytes=sources * layers * seen,
    )


def refit_demand(layout: Layout, itemsize: int, kept: int, tokens: int, seq_len: int) -> Demand:
    """Return what a refit requires of the layer runner. It visits each layer once, so none stays loaded."""
    shape, down = layout.shape, kept * layout.width * layout.shape.expert_width
    down_size = 4 if layout.quantisation else layout.itemsize  # as stored, or decoded
    streams = 2 * stream_bytes(layout, itemsize)  # the original's and the smaller model's
    error, inputs = 4 * layout.width, layout.width * itemsize  # the error is in float32
    features = shape.top_k * shape.expert_width * (2 if itemsize == 2 and layout.dtype != "float16" else 4)
    # The solver keeps a second copy of the checking tokens' error. The inputs are gone by then, but where the stream is
    # not linear in the experts' output, the fitting tokens' inputs and features are stored beside the error.
    stored = streams + error + max(features + CHECKING_SHARE * error, (1 - CHECKING_SHARE) * (inputs + features))
    routing = shape.top_k * (3 * 8 + 2 * 4)  # each pair's expert, place in order and row, and its gate twice
    # The down projections, their change and the best change so far, in float32; and a Gram matrix for each expert.
    solver = down * (down_size + 2 * 4) + 4 * kept * shape.expert_width**2
    planned = layout.parts.largest_layer * itemsize - (layout.experts - kept) * layout.parts.expert * itemsize
    planned += down * down_size if down_size != itemsize else 0
    # An expert may get twice its share of the tokens, whose inputs and inner activations are gathered at once.
    gathered = min(1, 2 * shape.top_k / kept) * tokens * (layout.width + 3 * shape.expert_width) * 4
    # The solver takes the place of the layer, which is dropped before it starts.
    beside_layer = max(0, max(solver, planned) - layout.parts.largest_layer * itemsize) + gathered + tokens * routing
    return Demand(
        tokens,
        seq_len,
        streamed=Footprint(
            beside_layer, tokens * stored, save=tokens * streams, hot=tokens * (1 + CHECKING_SHARE) * error
        ),
        resident=None,
        # A layer's result, while it is written. A quantised one is encoded on the device, an expert at a time.
        host_bytes=down * down_size / (kept if layout.quantisation else 1),
        output_bytes=len(layout.moe_layers) * down * (4 if layout.quantisation else itemsize),
    )


def fidelity_demand(layout: Layout, itemsize: int, tokens: int, seq_len: int) -> Demand:
    """Return what a measurement of fidelity requires of the layer runner."""
    stream = tokens * stream_bytes(layout, itemsize)
    # Two models' log-probabilities, and three terms of their divergence, in float32.
    head = layout.parts.head * itemsize + 5 * 4 * min(HEAD_TOKENS, tokens) * layout.vocabulary
    return Demand(
        tokens,
        seq_len,
        streamed=Footprint(device=head, activations=stream),
        resident=Footprint(device=head),
        host_bytes=3 * stream,  # both models' final states, and the pieces that one is joined from
        output_bytes=stream,
    )


def _probe_bytes(layout: Layout, itemsize: int) -> int:
    """Return the size of one token in one layer's probe: its input, its logits and two numbers."""
    return layout.width * itemsize + 4 * (layout.experts + 2)
