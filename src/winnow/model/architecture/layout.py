"""Define what the workflow must know of a model, in a form that needs no torch. `inspection` derives it."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel

from winnow.model.architecture.split import Split
from winnow.model.tensors.names import DTYPES

# What only some models allow: predicting the router's choice among survivors, merging, and +refit.
Ability = Literal["reroute", "merge", "refit"]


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


class Routing(BaseModel, frozen=True):
    """A routing says how a router turns logits into gates."""

    top_k: int
    groups: int = 1
    top_groups: int = 1
    group_best: int = 2  # a group is ranked by the sum of this many of its best scores
    scoring: Literal["softmax", "sigmoid", "other"] = "softmax"
    normalise: bool = True
    scale: float = 1.0
    bias_on: Literal["scores", "logits"] = "scores"  # what a selection bias is added to
    hash_layers: tuple[int, ...] = ()  # where a table gives each token id's experts, and logits only their gates


class Layout(BaseModel, frozen=True):
    """A layout describes a model's experts and sizes."""

    model_type: str
    experts: int
    routing: Routing
    depth: int
    width: int  # of the residual stream
    vocabulary: int
    moe_layers: list[int]  # decoder layer indices
    mtp_layers: list[int]  # numbered on from the decoder's; no forward pass reaches them
    has_mtp: bool  # in its tensors or its config, with experts or without
    quantisation: str | None
    dtype: str  # of the tensors that are not quantised
    parameters: int
    size_bytes: int
    expert_bytes: int  # of one expert in every layer, as stored
    unable: dict[Ability, str]  # with the reason
    has_towers: bool  # for vision or audio
    in_vllm: bool  # vLLM has its architecture
    shape: Shape
    parts: Parts
    split: Split

    @property
    def itemsize(self) -> int:
        """The bytes of one number of `dtype`."""
        return dict(DTYPES.values())[self.dtype]

    def parameters_with(self, experts: int) -> int:
        """Return the model's parameters once each layer has only so many experts."""
        return self.parameters - (self.experts - experts) * self.parts.expert * len(self.moe_layers + self.mtp_layers)

    def bytes_with(self, experts: int) -> int:
        """Return the size of its stored weights once each layer has only so many experts."""
        return self.size_bytes - (self.experts - experts) * self.expert_bytes
