"""Write ggml's block types, in which llama.cpp stores weights. The package `gguf` reads them.

A weight is its code times a step, less an offset in some types. A *group* of 16 or 32 weights shares those. In the
K types and IQ4_XS they are small whole numbers, times one float16 for each *block* of 256.

Letters: B matrices, R rows, C columns, G groups, N blocks.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import IQ4_NL
from torch import Tensor

_CPU_SEARCH_WEIGHTS = 2**17  # at once, so that every try finds them in the cache
_LEAST_UNIT = 2.0**-24  # float16's smallest number
_TRIES = 7


class Scales(NamedTuple):
    """Holds a number for each group [B, R, G], as a float16 for each block [B, R, N] and whole multiples of it."""

    units: Tensor
    multiples: Tensor

    def values(self) -> Tensor:
        return (self.multiples.unflatten(2, (self.units.shape[2], -1)) * self.units[..., None]).flatten(2)


class Grid(NamedTuple):
    """Holds the values that each group's weights can take: `steps` times a code, less `offsets`."""

    steps: Scales
    offsets: Scales | None

    def shifted(self, weights: Tensor) -> Tensor:
        """Return weights [B, R, C] plus their offsets, which leaves only the steps to round to."""
        if not self.offsets:
            return weights
        offsets = self.offsets.values()
        return (weights.unflatten(2, (offsets.shape[2], -1)) + offsets[..., None]).flatten(2)


class _Block(NamedTuple):
    """Holds a block's parts, as bytes [..., 2] or as unsigned numbers."""

    codes: Tensor
    step_unit: Tensor
    steps: Tensor
    offset_unit: Tensor
    offsets: Tensor


@dataclass(frozen=True)
class BlockCodec:
    """A block codec chooses the grid for matrices, and lays their codes out as ggml does."""

    name: str
    group: int  # weights
    levels: range | tuple[int, ...]  # the codes, ascending. If none is negative, groups have offsets.
    multiples: range  # that a group's step can be of its block's unit
    narrowest: float  # the least share of a group's range that its grid is tried on
    parts: Callable[[_Block], Iterable[Tensor]]  # of a block, in their order

    def codes(self, ratios: Tensor) -> Tensor:
        """Return the levels nearest to weights that were divided by their steps. It may overwrite them."""
        if isinstance(self.levels, range):
            return ratios.round_().clamp_(self.levels[0], self.levels[-1])
        # The levels are whole, so the nearest is the same throughout each half of a unit.
        halves = ratios.clamp_(self.levels[0], self.levels[-1]).sub_(self.levels[0]).mul_(2).long()
        return _nearest_by_half(self.levels, ratios.device)[halves]

    def grid(self, weights: Tensor, costs: Tensor) -> Grid:
        """Return the grid with the least squared error, in which each column counts by its cost [B, C]."""
        rows = max(1, _CPU_SEARCH_WEIGHTS // weights[:, 0].numel()) if weights.is_cpu else weights.shape[1]
        costs = (costs / costs.amax(1, keepdim=True)).clamp(min=1e-8)[:, None].unflatten(2, (-1, self.group))
        search = self._search_with_offsets if self.levels[0] == 0 else self._search
        found = [search(part.unflatten(2, (-1, self.group)), costs) for part in weights.split(rows, 1)]
        steps, *offsets = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
        return Grid(self._storable(steps, is_step=True), self._storable(offsets[0], False) if offsets else None)

    def encode(self, codes: Tensor, grid: Grid) -> Tensor:
        """Return the bytes of each row: [B, R, C] -> [B, R, bytes]."""
        blocks = (grid.steps.units.shape[2], -1)
        if isinstance(self.levels, range):
            unsigned = codes - self.levels[0]
        else:
            unsigned = torch.bucketize(codes.contiguous(), torch.tensor(self.levels, device=codes.device).float())
        parts = [unsigned.to(torch.uint8).unflatten(2, blocks)]
        for scales in (grid.steps, grid.offsets or grid.steps):
            parts.append(scales.units.half()[..., None].contiguous().view(torch.uint8))
            parts.append((scales.multiples - self.multiples[0]).to(torch.uint8).unflatten(2, blocks))
        return torch.cat(list(self.parts(_Block(*parts))), 3).flatten(2)

    def _shares(self) -> list[float]:
        return [self.narrowest + (1.04 - self.narrowest) * place / (_TRIES - 1) for place in range(_TRIES)]

    def _search(self, groups: Tensor, costs: Tensor) -> list[Tensor]:
        """Return each group's step. Each try gives codes, and the step that suits those follows by least squares."""
        extreme, weighted = _extreme(groups), groups * costs
        steps, gains = [], []
        for level in (self.levels[0], self.levels[-1]):
            for share in self._shares()[:: 1 if level < 0 else 3]:  # the negative side reaches further
                codes = self.codes(groups * (level / share / extreme))
                fit, size = (codes * weighted).sum(3), (codes.square_() * costs).sum(3).clamp_(min=1e-30)
                steps.append(fit / size)
                gains.append(fit * steps[-1])
        return [_best(steps, torch.stack(gains).argmax(0))]

    def _search_with_offsets(self, groups: Tensor, costs: Tensor) -> list[Tensor]:
        """Return each group's step and offset, as `_search` does. An offset can't be negative."""
        low, high = groups.amin(3, keepdim=True).clamp(max=0), groups.amax(3, keepdim=True)
        total, weighted, top = costs.sum(3), groups * costs, self.levels[-1]
        centred, mean = (groups - (low + high) / 2) / (high - low).clamp(min=1e-30), weighted.sum(3) / total
        steps, offsets, gains = [], [], []
        for share in self._shares():
            for shift in (-1, 0, 1) if share < 1 else (0,):  # clipping one end, both or the other
                codes = self.codes((centred * (top / share)).add_(top / 2 * (1 + shift * (1 / share - 1))))
                counted = codes * costs
                first, second, fit = counted.sum(3), (counted * codes).sum(3), (counted * groups).sum(3)
                step = (fit - first * mean) / (second - first.square() / total).clamp(min=1e-12)
                offset = (step * first / total - mean).clamp(min=0)
                step = ((fit + offset * first) / second.clamp(min=1e-12)).clamp(min=0)
                steps.append(step)
                offsets.append(offset)
                gains.append(
                    step * (2 * fit + 2 * offset * first - step * second) - offset * total * (2 * mean + offset)
                )
        best = torch.stack(gains).argmax(0)
        return [_best(steps, best), _best(offsets, best)]

    def _storable(self, values: Tensor, is_step: bool) -> Scales:
        """Return the nearest values that can be stored. No step is zero, since weights are divided by it."""
        lowest, highest = self.multiples[0], self.multiples[-1]
        blocks = values.unflatten(2, (-1, GGML_QUANT_SIZES[GGMLQuantizationType[self.name]][0] // self.group))
        units = (_extreme(blocks) / (lowest if lowest < 0 else highest)).half().float()
        units = units.masked_fill(units == 0, _LEAST_UNIT)
        multiples = (blocks / units).round_().clamp_(lowest, highest)
        return Scales(units[..., 0], (multiples.masked_fill(multiples == 0, 1) if is_step else multiples).flatten(2))


def _extreme(values: Tensor) -> Tensor:
    """Return the value that is furthest from zero along the last axis, which it keeps. It is never zero itself."""
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    return torch.where(-low > high, low, high.clamp(min=1e-30))


def _best(tries: list[Tensor], chosen: Tensor) -> Tensor:
    return torch.stack(tries).gather(0, chosen[None])[0]


@cache
def _nearest_by_half(levels: tuple[int, ...], device: torch.device) -> Tensor:
    middles = (levels[0] + (half + 0.5) / 2 for half in range(2 * (levels[-1] - levels[0]) + 1))
    return torch.tensor([float(min(levels, key=lambda level: abs(level - x))) for x in middles], device=device)


def _bits(numbers: Tensor, first: int, count: int, stride: int) -> Tensor:
    """Pack `count` bits of each number, from bit `first` on. A byte holds those of numbers that are `stride` apart."""
    fields = (numbers >> first & (1 << count) - 1).unflatten(-1, (-1, 8 // count, stride))
    shifts = torch.arange(0, 8, count, dtype=torch.uint8, device=numbers.device)[:, None]
    return (fields << shifts).sum(-2, dtype=torch.uint8).flatten(-2)


def _signed(numbers: Tensor) -> Tensor:
    """Return numbers that count from -128 in two's complement."""
    return numbers ^ 128


def _six_bit_pairs(block: _Block) -> Tensor:
    """Return the 12 bytes in which Q4_K and Q5_K keep 8 steps and 8 offsets."""
    (steps, late_steps), (offsets, late_offsets) = block.steps.split(4, -1), block.offsets.split(4, -1)
    early = torch.cat([steps | late_steps >> 4 << 6, offsets | late_offsets >> 4 << 6], -1)
    return torch.cat([early, late_steps & 15 | late_offsets << 4], -1)


def _q2_k(block: _Block) -> list[Tensor]:
    return [block.steps | block.offsets << 4, _bits(block.codes, 0, 2, 32), block.step_unit, block.offset_unit]


def _q3_k(block: _Block) -> list[Tensor]:
    steps = [_bits(block.steps, 0, 4, 8), _bits(block.steps, 4, 2, 4)]
    return [_bits(block.codes, 2, 1, 32), _bits(block.codes, 0, 2, 32), *steps, block.step_unit]


def _q4_k(block: _Block) -> list[Tensor]:
    return [block.step_unit, block.offset_unit, _six_bit_pairs(block), _bits(block.codes, 0, 4, 32)]


def _q5_k(block: _Block) -> list[Tensor]:
    *scales, low = _q4_k(block)
    return [*scales, _bits(block.codes, 4, 1, 32), low]


def _q6_k(block: _Block) -> list[Tensor]:
    return [_bits(block.codes, 0, 4, 64), _bits(block.codes, 4, 2, 32), _signed(block.steps), block.step_unit]


def _iq4_xs(block: _Block) -> list[Tensor]:
    return [block.step_unit, _bits(block.steps, 4, 2, 1), _bits(block.steps, 0, 4, 1), _bits(block.codes, 0, 4, 16)]


def _iq4_nl(block: _Block) -> list[Tensor]:
    return [block.step_unit, _bits(block.codes, 0, 4, 16)]


def _q5_0(block: _Block) -> list[Tensor]:
    return [block.step_unit, _bits(block.codes, 4, 1, 1), _bits(block.codes, 0, 4, 16)]


def _q8_0(block: _Block) -> list[Tensor]:
    return [block.step_unit, _signed(block.codes + 1)]  # ggml's kernels take no -128


_ONE = range(1, 2)
_CODECS = (
    BlockCodec("Q2_K", 16, range(4), range(16), 0.6, _q2_k),
    BlockCodec("Q3_K", 16, range(-4, 4), range(-32, 32), 0.75, _q3_k),
    BlockCodec("IQ4_XS", 32, IQ4_NL.kvalues, range(-32, 32), 0.88, _iq4_xs),
    BlockCodec("Q4_K", 32, range(16), range(64), 0.88, _q4_k),
    BlockCodec("Q5_K", 32, range(32), range(64), 0.93, _q5_k),
    BlockCodec("Q6_K", 16, range(-32, 32), range(-128, 128), 0.97, _q6_k),
    # These take rows that 256 does not divide.
    BlockCodec("IQ4_NL", 32, IQ4_NL.kvalues, _ONE, 0.88, _iq4_nl),
    BlockCodec("Q5_0", 32, range(-16, 16), _ONE, 0.94, _q5_0),
    BlockCodec("Q8_0", 32, range(-127, 128), _ONE, 1.0, _q8_0),
)
BLOCK_CODECS = {codec.name: codec for codec in _CODECS}
