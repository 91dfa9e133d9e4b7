"""Search for the scales and codes that a block type stores.

A weight is its code times a step, less an offset in some types. A *group* of 16 or 32 weights shares those *scales*.
In most types they are small whole multiples of a *unit*, which is one float16 for each *block* of 256.

Rows come last, so that a scale applies to whole vectors. Letters: B matrices, R rows, C columns, N blocks, G groups,
W a group's columns, S its scales, T tries.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

COLUMNS = 32  # that are rounded together: whole groups, within one block
_CPU_TRIED_WEIGHTS = 2**18  # at once, so that they stay in the cache
_LEAST_UNIT = 2.0**-24  # float16's smallest number


class Block(NamedTuple):
    """Holds a block's parts, as bytes [..., 2] or as unsigned numbers."""

    codes: Tensor
    step_unit: Tensor
    steps: Tensor
    offset_unit: Tensor
    offsets: Tensor


class _Try(NamedTuple):
    errors: Tensor
    codes: Tensor
    multiples: Tensor


@dataclass(frozen=True)
class BlockCodec(ABC):
    """A block codec tries some scales for each group, keeps the best, and lays the codes out as ggml does."""

    name: str
    parts: Callable[[Block], Iterable[Tensor]]  # of a block, in their order
    group: int  # weights
    multiples: range | None  # that a scale can be of its unit; None if it is a float16 itself
    tries: tuple[Any, ...]  # what `_scales` makes scales of. The first sets the units.

    @property
    def block(self) -> int:
        return GGML_QUANT_SIZES[GGMLQuantizationType[self.name]][0]

    @abstractmethod
    def _scales(self, groups: Tensor, tries: Tensor) -> Tensor:
        """Return the scales [B, G, T, S, R] for groups [B, G, 1, W, R]."""

    @abstractmethod
    def _codes(self, ratios: Tensor, costs: Tensor) -> Tensor:
        """Return the codes nearest to weights over their steps [B, G, T, W, R], given the costs [B, G, W]."""

    @abstractmethod
    def _unsigned(self, codes: Tensor) -> Tensor:
        """Return the whole numbers that stand for codes [B, R, C]."""

    def units(self, weights: Tensor) -> Tensor:
        """Return the units [B, N, S, R] for weights [B, C, R], which give each block's widest group its scales."""
        first, groups = constant(self.tries, weights.device)[:1], weights.unflatten(1, (-1, 1, self.group))
        scales = self._scales(groups, first).unflatten(1, (-1, self.block // self.group))
        if not self.multiples:
            return torch.ones_like(scales[:, :, 0, 0])
        return _float16(_extreme(scales, 2)[:, :, 0, 0] / max(self.multiples, key=abs))

    def round(self, weights: Tensor, costs: Tensor, units: Tensor) -> tuple[Tensor, ...]:
        """Return the values [B, C, R], their codes and the multiples [B, G, S, R] for some columns of one block.

        They have the least squared error, in which each column counts by its cost [B, C]. The units are [B, S, R].
        """
        rows = weights.shape[2]
        if weights.is_cpu:
            rows = max(16, _CPU_TRIED_WEIGHTS // (len(self.tries) * costs.numel()))
        costs, found = costs.unflatten(1, (-1, self.group)), []
        for part, theirs in zip(weights.split(rows, 2), units[:, None, None].split(rows, 4), strict=True):
            codes, multiples = self._search(part.unflatten(1, (-1, 1, self.group)), costs, theirs)
            found.append((codes.flatten(1, 3), multiples.flatten(1, 2)))
        codes, multiples = (torch.cat(some, -1) for some in zip(*found, strict=True))
        return self.values(codes, multiples, units[:, None]), codes, multiples

    def values(self, codes: Tensor, multiples: Tensor, units: Tensor) -> Tensor:
        """Return the weights [B, C, R] that those codes, multiples and units [B, N, S, R] stand for."""
        steps, *offsets = (multiples.unflatten(1, (units.shape[1], -1)) * units[:, :, None]).flatten(1, 2).split(1, 2)
        values = codes.unflatten(1, (-1, self.group)) * steps
        return (values.sub_(offsets[0]) if offsets else values).flatten(1, 2)

    def encode(self, codes: Tensor, multiples: Tensor, units: Tensor) -> Tensor:
        """Return the bytes of each row [B, R, bytes], from what `round` and `units` gave for whole matrices."""
        blocks = (units.shape[1], -1)
        parts = [self._unsigned(codes.mT.contiguous()).unflatten(2, blocks)]
        for scale in (0, -1):
            floats = (units if self.multiples else multiples)[:, :, scale].mT
            parts.append(floats.half()[..., None].contiguous().view(torch.uint8))
            whole = self.multiples or range(1)
            parts.append(((multiples[:, :, scale].mT - whole[0]) / whole.step).to(torch.uint8).unflatten(2, blocks))
        return torch.cat(list(self.parts(Block(*parts))), 3).flatten(2)

    def _search(self, groups: Tensor, costs: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """Return the codes [B, G, 1, W, R] and the multiples [B, G, 1, S, R] for groups [B, G, 1, W, R]."""
        tried = self._best(self._scales(groups, constant(self.tries, groups.device)), groups, costs, units)
        # The tries are too coarse for a column with huge inputs, whose weight must be met closely.
        scales = self._fitted(groups, costs[:, :, None, :, None], tried.codes, tried.multiples * units)
        fitted = self._best(scales, groups, costs, units)
        is_better = fitted.errors < tried.errors
        return fitted.codes.where(is_better, tried.codes), fitted.multiples.where(is_better, tried.multiples)

    def _fitted(self, groups: Tensor, costs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        """Return more scales to try, which suit those codes by least squares."""
        counted = codes * costs
        return (counted * groups).sum(3, keepdim=True) / (counted * codes).sum(3, keepdim=True).clamp(min=1e-30)

    def _best(self, scales: Tensor, groups: Tensor, costs: Tensor, units: Tensor) -> _Try:
        multiples = self._storable(scales / units)
        steps, *offsets = (multiples * units).split(1, 3)
        ratios = (groups + offsets[0]).div_(steps) if offsets else groups / steps
        codes = self._codes(ratios, costs)
        errors, best = (costs[:, :, None, None] @ ratios.sub_(codes).square_()).mul_(steps.square()).min(2, True)
        return _Try(errors, codes.take_along_dim(best, 2), multiples.take_along_dim(best, 2))

    def _storable(self, multiples: Tensor) -> Tensor:
        """Return the nearest multiples that can be stored. No step is zero, since weights are divided by it."""
        if not (whole := self.multiples):
            return _float16(multiples)
        multiples.clamp_(whole[0], whole[-1]).sub_(whole[0]).div_(whole.step).round_().mul_(whole.step).add_(whole[0])
        steps = multiples[:, :, :, 0]
        steps.masked_fill_(steps == 0, 1)
        return multiples


@dataclass(frozen=True)
class SignedCodec(BlockCodec):
    """Has codes on both sides of zero. A try is a group's largest weight divided by its step."""

    levels: range | tuple[int, ...]  # the codes, ascending

    def _scales(self, groups: Tensor, tries: Tensor) -> Tensor:
        return _extreme(groups, 3) / tries[:, None, None]

    def _codes(self, ratios: Tensor, costs: Tensor) -> Tensor:
        within = ratios.clamp(self.levels[0], self.levels[-1])
        if isinstance(self.levels, range):
            return within.round_()
        # The levels are whole, so the nearest is the same throughout each half of a unit.
        halves = within.sub_(self.levels[0]).mul_(2).int().flatten()
        return constant(_nearest_by_half(self.levels), ratios.device).index_select(0, halves).view_as(ratios)

    def _unsigned(self, codes: Tensor) -> Tensor:
        if isinstance(self.levels, range):
            return (codes - self.levels[0]).to(torch.uint8)
        return torch.bucketize(codes, constant(self.levels, codes.device)).to(torch.uint8)


@dataclass(frozen=True)
class OffsetCodec(BlockCodec):
    """Has codes from zero up, and offsets. A try is the shares of a group's range that are cut off below and above."""

    top: int  # the largest code

    def _scales(self, groups: Tensor, tries: Tensor) -> Tensor:
        low, high = groups.amin(3, keepdim=True).clamp(max=0), groups.amax(3, keepdim=True)
        below, above = tries.T[..., None, None]
        offsets = (-low - below * (high - low)).clamp(min=0)
        return torch.cat([(high - above * (high - low) + offsets) / self.top, offsets], 3)

    def _fitted(self, groups: Tensor, costs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        """Return the best step for the offset, and the best offset for the step."""
        steps, offsets = scales.split(1, 3)
        new_steps = super()._fitted(groups + offsets, costs, codes, steps)
        new_offsets = ((codes * steps - groups) * costs).sum(3, keepdim=True) / costs.sum(3, keepdim=True)
        return torch.cat([torch.cat([new_steps, offsets], 3), torch.cat([steps, new_offsets], 3)], 2)

    def _codes(self, ratios: Tensor, costs: Tensor) -> Tensor:
        return ratios.clamp(0, self.top).round_()

    def _unsigned(self, codes: Tensor) -> Tensor:
        return codes.to(torch.uint8)


@cache
def constant(numbers: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return the numbers on a device, to which they are sent only once."""
    return torch.tensor(numbers, dtype=torch.float32, device=device)


def _extreme(values: Tensor, axis: int) -> Tensor:
    """Return the value that is furthest from zero along an axis, which it keeps."""
    low, high = values.amin(axis, keepdim=True), values.amax(axis, keepdim=True)
    return torch.where(-low > high, low, high)


def _float16(values: Tensor) -> Tensor:
    """Return the nearest float16 that is not zero."""
    rounded = values.half().float()
    return rounded.masked_fill(rounded == 0, _LEAST_UNIT)


@cache
def _nearest_by_half(levels: tuple[int, ...]) -> tuple[int, ...]:
    middles = (levels[0] + (half + 0.5) / 2 for half in range(2 * (levels[-1] - levels[0]) + 1))
    return tuple(min(levels, key=lambda level: abs(level - x)) for x in middles)
