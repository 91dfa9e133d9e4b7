"""Define MLX's affine codec: a weight is its code times a scale, plus a bias. A group of columns shares both."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from winnow.model.codecs.base import FLOATS, Headers, Packed, is_stored
from winnow.model.codecs.grid import GridCodec, Rounded, Stored

BITS, GROUP_SIZES = (2, 3, 4, 5, 6, 8), (32, 64, 128)

_CUTS = (0, 0.4, 0.8)  # steps that are tried off each end of a group's range
_REFITS = 2


class Affine(GridCodec):
    """A row's codes are one stream of bits, the lowest first, in 32-bit words."""

    name = "MLX"
    group_size: int

    def __init__(
        self, dtype: torch.dtype, group_size: int, bits: int, is_for: Callable[[str], bool] = lambda _: True
    ) -> None:
        """`is_for` says which modules it reads, since shapes alone don't tell the bits from the group size."""
        self.dtype, self.group_size, self.bits, self._is_for = dtype, group_size, bits, is_for
        self.description, self._top = f"MLX's {bits} bits in groups of {group_size}", 2**bits - 1

    def describe(self, name: str, headers: Headers) -> tuple[str, Packed] | None:
        module = name.removesuffix(".weight")
        if headers[name].dtype != "U32" or len(headers[name].shape) < 2 or not self._is_for(module):
            return None
        *rows, words = headers[name].shape
        columns, grid = 32 * words // self.bits, (f"{module}.scales", f"{module}.biases")
        if not all(is_stored(headers, part, FLOATS, (*rows, columns // self.group_size)) for part in grid):
            return None
        return name, Packed((*rows, columns), (name, *grid), self)

    def decode(self, *parts: Tensor) -> Tensor:
        words, scales, biases = parts
        eights = pad(words.view(torch.uint8).unflatten(1, (-1, self.bits)), (0, 8 - self.bits)).view(torch.int64)
        codes = (eights >> self._shifts(words.device) & self._top).view(*scales.shape, -1)
        return (codes * scales.float()[..., None] + biases.float()[..., None]).flatten(1)

    def stored(self, rows: int, columns: int) -> Stored:
        grid = (self.dtype, (rows, columns // self.group_size))
        return {"weight": (torch.uint32, (rows, columns * self.bits // 32)), "scales": grid, "biases": grid}

    def encode(self, rounded: Rounded, global_scales: Tensor) -> dict[str, Tensor]:
        codes, steps, offsets = rounded
        assert offsets is not None
        eights = (codes.long().unflatten(2, (-1, 8)) << self._shifts(codes.device)).sum(3, keepdim=True)
        words = eights.view(torch.uint8)[..., : self.bits].flatten(2).contiguous().view(torch.uint32)
        return {"weight": words, "scales": steps.to(self.dtype), "biases": offsets.to(self.dtype)}

    def widest_steps(self, groups: Tensor) -> Tensor:
        return (groups.amax(-1, keepdim=True) - groups.amin(-1, keepdim=True)) / self._top

    def codes(self, ratios: Tensor) -> Tensor:
        return ratios.round_().clamp_(0, self._top)

    def _search(self, groups: Tensor, costs: Tensor) -> Tensor:
        """Try some ranges, and then fit the best one's step and offset to its codes by least squares."""

        def tried(steps: Tensor, offsets: Tensor) -> Tensor:
            steps, offsets = self.storable(steps), offsets.to(self.dtype).float()
            return torch.cat([steps, offsets, self._error(groups - offsets, costs, steps)], 3)

        def mean(values: Tensor) -> Tensor:
            return (values * costs).sum(3, keepdim=True) / costs.sum(3, keepdim=True)

        def better(one: Tensor, other: Tensor) -> Tensor:
            return other.where(other[..., 2:] < one[..., 2:], one)

        low, widest = groups.amin(3, keepdim=True), self.widest_steps(groups)
        best = tried(widest, low)
        for below, above in filter(any, product(_CUTS, repeat=2)):
            best = better(best, tried(widest * (1 - (below + above) / 2**self.bits), low + below * widest))
        for _ in range(_REFITS):
            codes = self.codes((groups - best[..., 1:2]) / best[..., :1])
            centred = codes - (middle := mean(codes))
            steps = mean(centred * groups) / mean(centred.square()).clamp(min=1e-12)
            best = better(best, tried(steps, mean(groups) - steps * middle))
        return best[..., :2]

    def _shifts(self, device: torch.device) -> Tensor:
        """Return where each of 8 codes begins in their `bits` bytes."""
        return torch.arange(0, 8 * self.bits, self.bits, device=device)
