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
    has_towers: bool = False  # for vision or audio
    in_vllm: bool = True  # vLLM has its architecture
    # A layout that an earlier Winnow recorded lacks these. Read them through `shape`, `parts` and `split`.
    measured_shape: Shape | None = None
    measured_parts: Parts | None = None
    measured_split: Split | None = None

    @property
    def itemsize(self) -> int:
        """The bytes of one number of `dtype`."""
        return dict(DTYPES.values())[self.dtype]

    @property
    def split(self) -> Split:
        """Return the sizes that tensor parallelism divides, or a guess from the shape if they were not recorded."""
        return self.measured_split or Split.guessed(self.shape, {})

    @property
    def shape(self) -> Shape:
        """Return the widths of a forward pass, or a guess from the other sizes if they were not recorded."""
        if self.measured_shape:
            return self.measured_shape
        heads, expert_width = max(1, self.width // 128), self.parts.expert // (3 * self.width)
        attention = (heads, heads, self.width // heads)
        return Shape(self.width, *attention, 0, self.experts, self.routing.top_k, expert_width, self.vocabulary, True)

    @property
    def parts(self) -> Parts:
        """Return the parameters of each part, or a guess from the other sizes if they were not recorded."""
        if self.measured_parts:
            return self.measured_parts
        table, expert_layers = self.vocabulary * self.width, len(self.moe_layers) + len(self.mtp_layers)
        layers = self.parameters - table
        expert = self.expert_bytes * self.parameters // self.size_bytes // expert_layers
        return Parts(layers, layers // expert_layers, expert, table, table, expert * self.experts)
