"""Define the sizes that decide how much memory a model takes. This module imports no torch."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Shape:
    """A shape holds the widths that decide a forward pass's activations."""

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
    streams: int = 1  # hyper-connections hand several residual streams from layer to layer

    @classmethod
    def of(cls, model: Any, top_k: int = 0) -> Self:
        """Return the shape of a stock model, which needs no weights. `top_k` is 0 for a dense one."""
        text_config = model.config.get_text_config()
        config, width = text_config.to_dict(), text_config.hidden_size
        heads = config.get("num_attention_heads") or getattr(text_config, "num_attention_heads", 1)
        down = [tensor for name, tensor in model.named_parameters() if name.endswith(("down_proj", "down_proj.weight"))]
        routed = next((tensor for tensor in down if tensor.ndim == 3), None)
        dense_widths = [tensor.shape[1] for tensor in down if tensor.ndim == 2]
        return cls(
            width=width,
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_width=config.get("qk_head_dim") or config.get("head_dim") or width // heads,
            dense_width=max(dense_widths, default=0 if top_k else 4 * width),
            experts=1 if routed is None else len(routed),
            top_k=top_k,
            expert_width=0 if routed is None else routed[0].numel() // width,
            vocabulary=text_config.vocab_size,
            has_fused_attention=text_config._attn_implementation != "eager",
            streams=config.get("hc_mult") or config.get("hc_count") or 1,
        )


@dataclass(frozen=True)
class Parts:
    """Parts counts the text model's parameters by part. Towers and multi-token prediction are left out."""

    layers: int  # in all decoder layers together
    largest_layer: int
    expert: int  # one expert in one layer, with its row of the router
    head: int  # 0 if it is tied to the embeddings
    embeddings: int  # with whatever else lies outside the layers and the head
    largest_tensor: int  # of those in which experts are stored
