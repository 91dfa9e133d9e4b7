"""Define what a codec must say for Winnow to round weights to it. GPTQ is written against this alone.

Letters: B matrices, R rows, C columns, G groups.
"""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from winnow.model.codecs.base import Codec

Stored = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # types and shapes, by the last part of a tensor's name

_CPU_SEARCH_WEIGHTS = 2**17  # at once, so that every try finds them in the cache


class Rounded(NamedTuple):
    """Holds matrices as a codec's codes, with the steps and any offsets of their grids."""

    codes: Tensor  # [B, R, C]
    steps: Tensor  # [B, R, G]
    offsets: Tensor | None = None  # [B, R, G]

    def values(self) -> Tensor:
        groups = self.codes.unflatten(2, (self.steps.shape[2], -1)) * self.steps[..., None]
        return (groups if self.offsets is None else groups.add_(self.offsets[..., None])).flatten(2)


class GridCodec(Codec):
    """A grid codec also writes. A matrix is its codes times a step, which each group of a row's columns shares.

    A group may also have an offset. A codec that a format names is built from `dtype` and `group_size`.
    """

    dtype: torch.dtype  # the model's, to which the runtimes convert scales
    group_size: int | None  # None for one step a row

    step_factors: ClassVar[tuple[float, ...]] = (1.0,)  # multiples of `widest_steps` that are worth a try

    @abstractmethod
    def widest_steps(self, groups: Tensor) -> Tensor:
        """Return the least step that clips nothing along the last axis, which it keeps."""

    @abstractmethod
    def codes(self, ratios: Tensor) -> Tensor:
        """Return the grid's points nearest to weights that were divided by their steps. It may overwrite them."""

    @abstractmethod
    def stored(self, rows: int, columns: int) -> Stored:
        """Describe the tensors that hold a matrix."""

    @abstractmethod
    def encode(self, rounded: Rounded, global_scales: Tensor) -> dict[str, Tensor]:
        """Return the tensors that hold matrices with these global scales [B], each with B as its first axis."""

    def global_scales(self, largest_weights: Tensor) -> Tensor:
        """Return what each matrix is multiplied by before it is rounded, given the size of its largest weight."""
        return torch.ones_like(largest_weights)

    def storable(self, steps: Tensor) -> Tensor:
        """Return the nearest steps above zero that can be stored."""
        limits = torch.finfo(self.dtype)
        return steps.clamp(min=max(limits.tiny * limits.eps, 2.0**-60)).to(self.dtype).float()

    def best_grids(self, weights: Tensor, costs: Tensor) -> tuple[Tensor, ...]:
        """Return the steps [B, R, G], and any offsets, with the least squared error under the `costs` [B, C]."""
        shape = (-1, self.group_size or weights.shape[2])
        groups, costs = weights.unflatten(2, shape), costs[:, None].unflatten(2, shape)
        rows = max(1, _CPU_SEARCH_WEIGHTS // weights[:, 0].numel()) if weights.is_cpu else weights.shape[1]
        return torch.cat([self._search(part, costs) for part in groups.split(rows, 1)], 1).unbind(3)

    def _search(self, groups: Tensor, costs: Tensor) -> Tensor:
        """Return the step and any offset of each group [B, R, G, width], along the last axis."""
        widest = self.widest_steps(groups)
        tried = torch.cat([self.storable(widest * factor) for factor in self.step_factors], 3)
        if len(self.step_factors) == 1:
            return tried
        errors = torch.cat([self._error(groups, costs, steps) for steps in tried.split(1, 3)], 3)
        return tried.gather(3, errors.argmin(3, keepdim=True))

    def _error(self, groups: Tensor, costs: Tensor, steps: Tensor) -> Tensor:
        return self.codes(groups / steps).mul_(steps).sub_(groups).square_().mul_(costs).sum(3, keepdim=True)


def two_a_byte(numbers: Tensor) -> Tensor:
    """Pack whole numbers below 16 along the last axis, the low half first. The library's packers wait for the host."""
    return numbers[..., 0::2].add(numbers[..., 1::2], alpha=16).to(torch.uint8).contiguous()
