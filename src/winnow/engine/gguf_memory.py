"""Estimate what measuring a GGUF file's fidelity needs. This module imports no torch."""

import math

from winnow.engine.budget import Machine, Needs
from winnow.engine.forward_pass import bytes_per_token
from winnow.engine.memory import cache_bytes, fidelity_needs
from winnow.model.architecture.layout import Layout

REQUESTS_IN_FLIGHT = 2  # so that llama-server computes one sequence while the one before is sent and parsed

_JSON_BYTES = 100  # of one number: in the server's tree, as text on both sides, and as a Python float


def gguf_fidelity_needs(layout: Layout, machine: Machine, *, file_bytes: int, tokens: int, seq_len: int) -> Needs:
    """Return the needs of llama-server with the whole file, and of the job beside it. The layout is the original's."""
    logits = 4 * seq_len * layout.vocabulary  # which llama.cpp computes for every token, and copies to the host
    forward = cache_bytes(layout, 2) + bytes_per_token(layout.shape, 4, seq_len, is_grouped=True)
    server = file_bytes + seq_len * forward + logits
    # Of the original, the job loads the embeddings, one layer and the head. The file's head is in float32.
    original = fidelity_needs(layout, Machine(0, 0, machine.itemsize, machine.on_cpu), tokens=1, seq_len=seq_len)
    head = 4 * layout.vocabulary * layout.width
    device = math.ceil(server + head + original.least_device_bytes)
    states = layout.width * (tokens * (2 * 4 + machine.itemsize) + REQUESTS_IN_FLIGHT * seq_len * _JSON_BYTES)
    # A llama.cpp that was built without this device keeps the file in host memory.
    host = states + logits + original.host_bytes + (0 if machine.on_cpu else file_bytes + head)
    return Needs(device, host, 0, device, is_resident=True)
