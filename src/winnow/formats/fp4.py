"""Decode the 4-bit float formats, which store two E2M1 numbers a byte, low half first."""

import torch
from torch import Tensor

from winnow.formats.packed import FLOATS, Format, Headers, Packed, is_stored, one_each

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
NVFP4_GROUP = 16


class MXFP4(Format):
    """gpt-oss's format has a power of two per 32 numbers, and stores each matrix transposed."""

    name = description = "MXFP4"

    def describe(self, name: str, headers: Headers) -> tuple[str, Packed] | None:
        stem = name.removesuffix("_blocks")
        if stem == name or len(headers[name].shape) != 4:
            return None
        experts, rows, blocks, block_bytes = headers[name].shape
        return stem, Packed((experts, 2 * blocks * block_bytes, rows), (name, f"{stem}_scales"), self)

    def decode(self, *parts: Tensor) -> Tensor:
        blocks, scales = parts
        return (_unpack(blocks) * (scales.float() - 127).exp2()[..., None]).flatten(1).T


class NVFP4(Format):
    """compressed-tensors' NVFP4 has a float8 scale per 16 numbers, which is divided by one scale for the matrix."""

    name = description = "compressed-tensors NVFP4"
    _values_ending, _global_ending = "_packed", "_global_scale"

    def describe(self, name: str, headers: Headers) -> tuple[str, Packed] | None:
        if not name.endswith(self._values_ending) or headers[name].dtype != "U8" or len(headers[name].shape) < 2:
            return None
        stem = name.removesuffix(self._values_ending)
        *stack, rows, pairs = headers[name].shape
        groups, remainder = divmod(2 * pairs, NVFP4_GROUP)
        scales, global_scale = f"{stem}_scale", stem + self._global_ending
        has_scales = not remainder and is_stored(headers, scales, ("F8_E4M3",), (*stack, rows, groups))
        if not (has_scales and is_stored(headers, global_scale, FLOATS, (), (1,), *one_each(stack))):
            return None
        return stem, Packed((*stack, rows, 2 * pairs), (name, scales, global_scale), self)

    def decode(self, *parts: Tensor) -> Tensor:
        pairs, scales, global_scale = parts
        combined = self._combine(scales.float(), global_scale.float())
        return (_unpack(pairs).unflatten(1, (-1, NVFP4_GROUP)) * combined[..., None]).flatten(1)

    def _combine(self, scales: Tensor, global_scale: Tensor) -> Tensor:
        return scales / global_scale


class ModelOptNVFP4(NVFP4):
    """ModelOpt's NVFP4 has other names, and multiplies by the matrix's scale."""

    name = description = "ModelOpt NVFP4"
    _values_ending, _global_ending = "", "_scale_2"

    def _combine(self, scales: Tensor, global_scale: Tensor) -> Tensor:
        return scales * global_scale


def _unpack(pairs: Tensor) -> Tensor:
    magnitudes = torch.tensor(_MAGNITUDES, device=pairs.device)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2).int()
    return torch.cat([magnitudes, -magnitudes])[codes]
