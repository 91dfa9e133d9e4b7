"""Define what the workflow must know of a model, in a form that needs no torch. `inspection` derives it."""

from typing import Literal

from pydantic import BaseModel

from winnow.model.architecture.shape import Parts, Shape
from winnow.model.architecture.split import Split
from winnow.model.tensors.names import DTYPES

# What only some models allow: predicting the router's choice among survivors, merging, and +refit.
Ability = Literal["reroute", "merge", "refit"]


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
