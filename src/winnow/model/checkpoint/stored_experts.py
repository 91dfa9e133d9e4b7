"""Describe how a checkpoint stores one of the class's tensors that have an expert axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from torch import Tensor
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

from winnow.errors import Unsupported
from winnow.model.architecture.derive import Architecture, ExpertTensor
from winnow.model.codecs.base import Packed

# Gate, up and down. vLLM takes the second spelling for Granite.
_SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
MLX_STACKS = {"gate_up": ("switch_mlp.gate_proj", "switch_mlp.up_proj"), "down": ("switch_mlp.down_proj",)}


def renumbered(name: str, expert: int) -> str:
    """Return the name that a single expert's tensor would have for another expert."""
    parts = name.split(".")
    place = max(place for place, part in enumerate(parts) if part.isdigit())
    return ".".join([*parts[:place], str(expert), *parts[place + 1 :]])


@dataclass(frozen=True)
class StoredExperts:
    """StoredExperts runs transformers' weight conversion backwards as views, which serve both to read and to write."""

    tensor: ExpertTensor
    names: tuple[str, ...]  # of its parts, such as gate and up; those of expert 0 if each is stored apart
    operations: tuple[Any, ...]

    @classmethod
    def of(
        cls, tensor: ExpertTensor, by_pattern: Mapping[str, list[str]], converter: Any, stored: Mapping[str, Packed]
    ) -> Self:
        """Describe a tensor from `by_pattern`, the stored names that matched each of the converter's patterns."""
        names = tuple(found[0] for found in by_pattern.values())
        operations: Sequence[Any] = converter.operations if converter else ()
        for operation in operations:
            if type(operation) not in (Concatenate, MergeModulelist, Transpose):
                raise Unsupported(
                    f"{names[0]} is loaded through {type(operation).__name__}, which is not supported for experts. "
                    "See docs/models.md."
                )
        # With check_dims, transformers takes a tensor either way round.
        is_as_loaded = stored[names[0]].shape == tensor.shape
        applied = tuple(step for step in operations if not (getattr(step, "check_dims", False) and is_as_loaded))
        is_separate = any(isinstance(step, MergeModulelist) for step in applied)
        return cls(tensor, tuple(renumbered(name, 0) if is_separate else name for name in names), applied)

    @property
    def is_separate(self) -> bool:
        return any(isinstance(operation, MergeModulelist) for operation in self.operations)

    @cached_property
    def axis(self) -> int:
        """Return the expert axis of parts that are not separate."""
        one, two = (self.views(self.tensor.meta(count))[self.names[0]].shape for count in (2, 4))
        return next(axis for axis in range(len(one)) if one[axis] != two[axis])

    def stacks(self, loaded: Tensor) -> dict[str, Tensor]:
        """Return, for each of `names`, its part of the class's tensor, which may have any number of experts."""
        parts = [loaded]
        for step in reversed(self.operations):
            if isinstance(step, Transpose):
                parts = [part.transpose(step.dim0, step.dim1) for part in parts]
            elif isinstance(step, Concatenate):
                parts = list(parts[0].chunk(len(self.names), step.dim))
        return dict(zip(self.names, parts, strict=True))

    def views(self, loaded: Tensor) -> dict[str, Tensor]:
        """Return, by stored name, the views of the class's tensor, which may have any number of experts."""
        stacks = self.stacks(loaded)
        if not self.is_separate:
            return stacks
        return {renumbered(name, expert): view for name, stack in stacks.items() for expert, view in enumerate(stack)}


def linear_expert_converters(architecture: Architecture) -> list[Any]:
    """Return the conversions that join experts which a quantiser stored one by one, for a class that has them fused.

    llm-compressor and ModelOpt quantise only Linear modules, so they first split fused experts into such modules.
    There are no conversions if the class interleaves gate and up.
    """
    experts = architecture.experts_module
    if not (experts.has_gate and experts.is_concatenated):
        return []

    def converter(sources: list[str], target: str) -> Any:
        operations: list[Any] = [MergeModulelist(dim=0), *([Concatenate(dim=1)] if len(sources) > 1 else [])]
        operations += [Transpose(1, 2)] if experts.is_transposed else []
        return WeightConverter([f".experts.*.{name}.weight" for name in sources], f".experts.{target}", operations)

    return [
        each
        for gate, up, down in _SPELLINGS
        for each in (converter([gate, up], "gate_up_proj"), converter([down], "down_proj"))
    ]


def mlx_converters() -> list[Any]:
    """Return the conversions that join MLX's stacks of experts."""
    return [
        WeightConverter([f".{stack}.weight" for stack in stacks], f".experts.{role}_proj", [Concatenate(dim=1)])
        for role, stacks in MLX_STACKS.items()
    ]
