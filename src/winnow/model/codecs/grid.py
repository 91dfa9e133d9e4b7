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
    """Holds matrices as a codec's codes and their steps."""

    codes: Tensor  # [B, R, C]
    steps: Tensor  # [B, R, G]

    def values(self) -> Tensor:
        return (self.codes.unflatten(2, (self.steps.shape[2], -1)) * self.steps[..., None]).flatten(2)


class GridCodec(Codec):
    """A grid codec also writes. A matrix is its codes times a step, which each group of a row's columns shares.

    Each is built from `dtype` and `group_size`, in that order.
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

    def best_steps(self, weights: Tensor, costs: Tensor) -> Tensor:
        """Return the steps [B, R, G] with the least squared error, in which each column counts by its cost [B, C]."""
        shape = (-1, self.group_size or weights.shape[2])
        groups, costs = weights.unflatten(2, shape), costs[:, None].unflatten(2, shape)
        if len(self.step_factors) == 1:
            return self.storable(self.widest_steps(groups))[..., 0]

        def search(part: Tensor) -> Tensor:
            widest = self.widest_steps(part)
            tried = torch.cat([self.storable(widest * factor) for factor in self.step_factors], 3)
            errors = [
                self.codes(part / steps).mul_(steps).sub_(part).square_().mul_(costs).sum(3)
                for steps in tried.split(1, 3)
            ]
            return tried.gather(3, torch.stack(errors, 3).argmin(3, keepdim=True))[..., 0]

        rows = max(1, _CPU_SEARCH_WEIGHTS // weights[:, 0].numel()) if weights.is_cpu else weights.shape[1]
        return torch.cat([search(part) for part in groups.split(rows, 1)], 1)


def two_a_byte(numbers: Tensor) -> Tensor:
    """Pack whole numbers below 16 along the last axis, the low half first. The library's packers wait for the host."""
    return numbers[..., 0::2].add(numbers[..., 1::2], alpha=16).to(torch.uint8).contiguous()
