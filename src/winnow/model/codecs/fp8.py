"""Decode and encode float8 matrices, which have a scale per block, per row or per matrix."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from winnow.model.codecs.base import FLOATS, Codec, Headers, Packed, is_stored, named_after, one_each, pieces
from winnow.model.codecs.grid import GridCodec, Rounded, Stored

Block = tuple[int | None, int | None]  # the rows and columns that share a scale; None is all of them

PER_CHANNEL: Block = (1, None)
PER_TENSOR: Block = (None, None)

FLOAT8, LARGEST_FLOAT8 = torch.float8_e4m3fn, 448.0

_SCALE_TYPES = (*FLOATS, "F8_E8M0")


class FP8(Codec):
    """Each E4M3 value is multiplied by its block's scale. Blocks at the edges may be partial."""

    def __init__(self, block: Block, scale_ending: str = "_scale", powers_of_two: bool = False) -> None:
        self.block, self._scale_ending, self._powers_of_two = block, scale_ending, powers_of_two
        unit = {PER_CHANNEL: "channel", PER_TENSOR: "tensor"}.get(block)
        self.name = f"per-{unit} FP8" if unit else "block FP8"
        self.description = f"float8 with a scale per {unit or f'{block[0]} × {block[1]} block'}"

    def describe(self, name: str, headers: Headers) -> tuple[str, Packed] | None:
        if headers[name].dtype != "F8_E4M3" or len(headers[name].shape) < 2:
            return None
        *stack, rows, columns = shape = headers[name].shape
        shapes = [(*stack, pieces(rows, self.block[0]), pieces(columns, self.block[1]))]
        shapes += {PER_CHANNEL: [(*stack, rows)], PER_TENSOR: one_each(stack)}.get(self.block, [])
        scales = named_after(name, self._scale_ending, headers)
        return (
            (name, Packed(shape, (name, scales), self)) if is_stored(headers, scales, _SCALE_TYPES, *shapes) else None
        )

    def decode(self, *parts: Tensor) -> Tensor:
        values, scales = parts
        return values.float() * self._spread(scales, values.shape)

    def encode_blocks(self, matrix: Tensor, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return a matrix's values, and its scales as [row blocks, column blocks], rounded as publishers do it."""
        matrix, (rows, columns) = matrix.float(), self._block_of(matrix.shape)
        whole = pad(matrix.abs(), (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows))
        largest = whole.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3))
        scales = torch.where(largest > 0, largest / LARGEST_FLOAT8, 1)
        if self._powers_of_two or scale_dtype == torch.float8_e8m0fnu:
            scales = scales.log2().ceil().exp2()
        scales = scales.clamp(min=torch.finfo(scale_dtype).tiny).to(scale_dtype)  # in float16 it could be rounded to 0
        return to_float8(matrix / self._spread(scales, matrix.shape)), scales

    def _block_of(self, shape: torch.Size) -> tuple[int, int]:
        return self.block[0] or shape[0], self.block[1] or shape[1]

    def _spread(self, scales: Tensor, shape: torch.Size) -> Tensor:
        """Return the scales in a shape that broadcasts to the matrix's."""
        if self.block in (PER_CHANNEL, PER_TENSOR):
            return scales.float().reshape(-1, 1)
        rows, columns = self._block_of(shape)
        by_row = scales.float().repeat_interleave(columns, 1)[:, : shape[1]]
        return by_row.repeat_interleave(rows, 0)[: shape[0]]


class ChannelFP8(FP8, GridCodec):
    """ChannelFP8 has a scale a row."""

    def __init__(self, dtype: torch.dtype, group_size: None = None) -> None:
        super().__init__(PER_CHANNEL)
        self.dtype, self.group_size = dtype, group_size

    def widest_steps(self, groups: Tensor) -> Tensor:
        return groups.abs().amax(-1, keepdim=True) / LARGEST_FLOAT8

    def codes(self, ratios: Tensor) -> Tensor:
        return to_float8(ratios).float()

    def stored(self, rows: int, columns: int) -> Stored:
        return {"weight": (FLOAT8, (rows, columns)), "weight_scale": (self.dtype, (rows, 1))}

    def encode(self, rounded: Rounded, global_scales: Tensor) -> dict[str, Tensor]:
        return {"weight": rounded.codes.to(FLOAT8), "weight_scale": rounded.steps.to(self.dtype)}


def to_float8(values: Tensor) -> Tensor:
    """Return the nearest float8 numbers. Unclamped, the largest would become NaN."""
    return values.clamp(-LARGEST_FLOAT8, LARGEST_FLOAT8).to(FLOAT8)
