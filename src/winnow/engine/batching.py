"""Choose `batch_tokens=auto` for a model that is loaded whole. A sweep's batch comes from its budget."""

import logging
from dataclasses import replace

from winnow.engine.budget import auto_batch_tokens, bytes_per_token, saturating_tokens
from winnow.engine.compute import Compute
from winnow.model.architecture.shape import Shape

log = logging.getLogger(__name__)


def with_batch(compute: Compute, shape: Shape, weights_bytes: float, length: int, with_logits: bool = False) -> Compute:
    """Return `compute` with its batch chosen, unless the user has. `weights_bytes` are those on the device at once."""
    if compute.batch_tokens:
        return compute
    on_cpu = compute.device.type == "cpu"
    token_bytes = bytes_per_token(shape, compute.dtype.itemsize, length, not on_cpu, with_logits)
    tokens = auto_batch_tokens(shape, on_cpu, compute.memory_bytes - weights_bytes, token_bytes)
    log.info(
        "batch_tokens=auto chose %d: %d keep the device busy, and each takes %.0f kB",
        *(tokens, saturating_tokens(shape, on_cpu), token_bytes / 1e3),
    )
    return replace(compute, batch_tokens=tokens)
