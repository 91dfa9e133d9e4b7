"""Estimate the memory that measuring fidelity and generating take. This module imports no torch."""

import math

from winnow.engine.budget import Budget, Demand, Footprint, Machine, Needs, bytes_per_token, make_budget, stream_bytes
from winnow.model.architecture.layout import Layout

HEAD_TOKENS = 256  # logits are a vocabulary wide, so fidelity makes them a few tokens at a time
REQUESTS_IN_FLIGHT = 2  # so that llama-server computes one sequence while the one before is sent and parsed

_ANSWER_TOKENS, _ANSWERS = 2048, 256  # a prompt with its answer, and how many of them keep a device busy
_JSON_BYTES = 100  # of one number: in the server's tree, as text on both sides, and as a Python float


def fidelity_budget(layout: Layout, machine: Machine, *, tokens: int, seq_len: int) -> Budget:
    """Return the budget of measuring fidelity on `tokens`. The original's layout gives a bound for a smaller model."""
    states = tokens * stream_bytes(layout, machine.itemsize)
    # Two models' log-probabilities, and three terms of their divergence, in float32.
    head = Footprint(layout.parts.head * machine.itemsize + 5 * 4 * min(HEAD_TOKENS, tokens) * layout.vocabulary)
    # The host has both models' final states, and the pieces that one is joined from.
    demand = Demand(tokens, seq_len, head, head, host_bytes=3 * states, output_bytes=states, is_saved=False)
    return make_budget(layout, machine, demand)


def gguf_fidelity_needs(layout: Layout, machine: Machine, *, file_bytes: int, tokens: int, seq_len: int) -> Needs:
    """Return the needs of llama-server with the whole file, and of the job beside it. The layout is the original's."""
    logits = 4 * seq_len * layout.vocabulary  # which llama.cpp computes for every token, and copies to the host
    forward = cache_bytes(layout, 2) + bytes_per_token(layout.shape, 4, seq_len, is_grouped=True)
    server = file_bytes + seq_len * forward + logits
    # Of the original, the job loads the embeddings, one layer and the head. The file's head is in float32.
    original = fidelity_budget(layout, Machine(0, 0, machine.itemsize, machine.on_cpu), tokens=1, seq_len=seq_len).needs
    head = 4 * layout.vocabulary * layout.width
    device = math.ceil(server + head + original.least_device_bytes)
    states = layout.width * (tokens * (2 * 4 + machine.itemsize) + REQUESTS_IN_FLIGHT * seq_len * _JSON_BYTES)
    # A llama.cpp that was built without this device keeps the file in host memory.
    host = states + logits + original.host_bytes + (0 if machine.on_cpu else file_bytes + head)
    return Needs(device, host, 0, device, is_resident=True)


def generation_needs(layout: Layout, machine: Machine, *, experts: int) -> Needs:
    """Return the needs of generating in process with `experts` in each layer.

    `machine.device_bytes` is that of all the job's devices together. If `is_resident` is false, the model can't run.
    """
    parts, shape, size = layout.parts, layout.shape, machine.itemsize
    weights = layout.parameters_with(experts) * size
    cache = _ANSWER_TOKENS * cache_bytes(layout, size)
    forward = math.ceil(_ANSWER_TOKENS * bytes_per_token(shape, size, _ANSWER_TOKENS, not machine.on_cpu))
    least, ample = (weights + forward + answers * cache for answers in (1, _ANSWERS))
    host = 2 * parts.largest_layer * size  # a model passes through host memory about a layer at a time
    return Needs(max(least, min(ample, machine.device_bytes)), host, 0, least, least <= machine.device_bytes)


def cache_bytes(layout: Layout, itemsize: int) -> int:
    """Return one token's keys and values. Sliding, linear and latent attention may store less."""
    return 2 * layout.depth * layout.shape.kv_heads * layout.shape.head_width * itemsize
