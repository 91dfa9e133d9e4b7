"""Estimate the memory of a forward pass, and the batch that it allows. This module imports no torch.

Letters: D stream width, H query heads, E experts, K experts per token.
"""

from winnow.model.architecture.shape import Shape

ACTIVATIONS_SHARE = 0.5  # of the memory that the weights leave; the rest is for the stream and for fragmentation
# A matrix product is limited by arithmetic, and no longer by reading its weights, from a few hundred rows on a CPU
# and about a thousand on an accelerator. Below the second number of each, the overhead per call shows.
_CPU_SATURATION, _ACCELERATOR_SATURATION = (512, 2048), (2048, 8192)  # rows per expert, and least tokens


def bytes_per_token(shape: Shape, size: int, length: int, is_grouped: bool, with_logits: bool = False) -> float:
    """Return the peak of a forward pass, whose parts run one after another and so reuse their memory."""
    D, K, inner = shape.width, shape.top_k, shape.expert_width
    queries, keys = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
    # The embeddings, the layer's input, the stream after attention, and its normalised copy.
    stream = 4 * shape.streams * D * size
    # Queries with three terms of their rotation, keys and values. Plain attention also holds H scores per position,
    # twice as they are masked and once in a float32 softmax.
    attention: float = (4 * queries + 2 * keys - D) * size
    attention += 0 if shape.has_fused_attention else shape.heads * length * (2 * size + 4)
    # The gate, its activation, the up projection and their product.
    dense = 3 * shape.dense_width * size
    if is_grouped:  # K copies of the input before and after sorting, of the inner activations and of the output
        experts: float = K * (2 * D * size + max(4 * inner * size, 3 * D * size))
    else:  # a float32 sum, and the same for one expert at a time, which may get twice its share
        experts = 4 * D + min(1, 2 * K / shape.experts) * (3 * D + 3 * inner) * size
    logits = shape.vocabulary * (size + 4) if with_logits else 0  # and their float32 softmax
    return stream + max(attention, dense, experts, logits)


def least_efficient_tokens(on_cpu: bool) -> int:
    """Return the smallest batch in which the overhead per call does not show."""
    return (_CPU_SATURATION if on_cpu else _ACCELERATOR_SATURATION)[1]


def saturating_tokens(shape: Shape, on_cpu: bool) -> int:
    """Return the batch that keeps the device busy."""
    rows, least = _CPU_SATURATION if on_cpu else _ACCELERATOR_SATURATION
    return max(least, rows * shape.experts // shape.top_k if shape.top_k else 0)


def auto_batch_tokens(shape: Shape, on_cpu: bool, free_bytes: float, token_bytes: float) -> int:
    """Return as many tokens as keep the device busy, or fewer if their activations would not fit."""
    saturating, fitting = saturating_tokens(shape, on_cpu), max(1, int(ACTIVATIONS_SHARE * free_bytes / token_bytes))
    # A power of two, so that a little more or less free memory gives the same batches, and so the same rounding.
    return saturating if saturating <= fitting else 1 << fitting.bit_length() - 1
