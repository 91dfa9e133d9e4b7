"""`batch_tokens=auto`: as many tokens as keep the device busy, if their activations fit.

Letters: D stream width, H and G query and key-value heads, d head width, L sequence length, E experts, K experts per
token, I expert width, V vocabulary, s bytes per number.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any, Self

from winnow.runtime.compute import Compute

log = logging.getLogger(__name__)

_ACTIVATIONS_SHARE = 0.5  # of the memory that the weights leave; the rest is for the stream and for fragmentation
# A matrix product is limited by arithmetic, and no longer by reading its weights, from a few hundred rows on a CPU
# and about a thousand on an accelerator. Below the second number of each, the overhead per call shows.
_CPU_SATURATION, _ACCELERATOR_SATURATION = (512, 2048), (2048, 8192)  # rows per expert, and least tokens


@dataclass(frozen=True)
class Shape:
    width: int
    heads: int
    kv_heads: int
    head_width: int
    dense_width: int  # of the widest feed-forward block that every token passes
    experts: int
    top_k: int
    expert_width: int
    vocabulary: int
    has_fused_attention: bool

    @classmethod
    def of(cls, model: Any, top_k: int = 0) -> Self:
        """From a stock model, which needs no weights. `top_k` is 0 for a dense one."""
        text_config = model.config.get_text_config()
        config, width = text_config.to_dict(), text_config.hidden_size
        heads = config.get("num_attention_heads") or getattr(text_config, "num_attention_heads", 1)
        down = [own for name, own in model.named_parameters() if name.endswith(("down_proj", "down_proj.weight"))]
        routed = next((own for own in down if own.ndim == 3), None)
        return cls(
            width=width,
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_width=config.get("qk_head_dim") or config.get("head_dim") or width // heads,
            dense_width=max((own.shape[1] for own in down if own.ndim == 2), default=0 if top_k else 4 * width),
            experts=1 if routed is None else len(routed),
            top_k=top_k,
            expert_width=0 if routed is None else routed[0].numel() // width,
            vocabulary=text_config.vocab_size,
            has_fused_attention=text_config._attn_implementation != "eager",
        )


def bytes_per_token(shape: Shape, size: int, length: int, is_grouped: bool, with_logits: bool = False) -> float:
    """The peak of a forward pass, whose parts run one after another and so reuse their memory."""
    D, K, inner = shape.width, shape.top_k, shape.expert_width
    queries, keys = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
    # The embeddings, the layer's input, the stream after attention, and its normalised copy.
    stream = 4 * D * size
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


def with_batch(compute: Compute, shape: Shape, weights_bytes: float, length: int, with_logits: bool = False) -> Compute:
    """`compute` with its batch chosen, unless the user has. `weights_bytes` are those on the device at once."""
    if compute.batch_tokens:
        return compute
    on_cpu = compute.device.type == "cpu"
    rows, least = _CPU_SATURATION if on_cpu else _ACCELERATOR_SATURATION
    saturating = max(least, rows * shape.experts // shape.top_k if shape.top_k else 0)
    each = bytes_per_token(shape, compute.dtype.itemsize, length, not on_cpu, with_logits)
    fitting = max(1, int(_ACTIVATIONS_SHARE * (compute.memory_bytes - weights_bytes) / each))
    # A power of two, so that a little more or less free memory gives the same batches, and so the same rounding.
    tokens = saturating if saturating <= fitting else 1 << fitting.bit_length() - 1
    log.info(
        "batch_tokens=auto chose %d: %d keep the device busy, and %d fit at %.0f kB each",
        *(tokens, saturating, fitting, each / 1e3),
    )
    return replace(compute, batch_tokens=tokens)
