"""Define the 4-bit float codecs, which store two E2M1 numbers a byte, low half first."""

from abc import abstractmethod

import torch
from torch import Tensor

from winnow.model.codecs.base import FLOATS, Codec, Headers, Packed, is_stored, named_after, one_each
from winnow.model.codecs.fp8 import FLOAT8, LARGEST_FLOAT8
from winnow.model.codecs.grid import GridCodec, Rounded, Stored, two_a_byte
from winnow.model.tensors.transfer import to_device

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
NVFP4_GROUP = 16
_MXFP4_GROUP = 32
_LEAST_NORMAL_FLOAT8 = 2.0**-6


class MXFP4(Codec):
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


class LinearMXFP4(Codec):
    """DeepSeek-V4's MXFP4 keeps a Linear module's rows, and the name of its weight."""

    name = description = "MXFP4"

    def describe(self, name: str, headers: Headers) -> tuple[str, Packed] | None:
        if headers[name].dtype not in ("I8", "U8") or len(headers[name].shape) != 2 or not name.endswith(".weight"):
            return None
        rows, pairs = headers[name].shape
        groups, remainder = divmod(2 * pairs, _MXFP4_GROUP)
        scales = named_after(name, ".scale", headers)
        if remainder or not is_stored(headers, scales, ("F8_E8M0", *FLOATS), (rows, groups)):
            return None
        return name, Packed((rows, 2 * pairs), (name, scales), self)

    def decode(self, *parts: Tensor) -> Tensor:
        pairs, scales = parts
        return (_unpack(pairs.to(torch.uint8)).unflatten(1, (-1, _MXFP4_GROUP)) * scales.float()[..., None]).flatten(1)


class _TwoScaleFP4(Codec):
    """NVIDIA's FP4 has a float8 scale per 16 numbers, and a global scale for the matrix."""

    _values_ending: str
    _global_ending: str
    _transposed = False

    def describe(self, name: str, headers: Headers) -> tuple[str, Packed] | None:
        header, stem = headers[name], name.removesuffix(self._values_ending)
        if not name.endswith(self._values_ending) or header.dtype != "U8" or len(header.shape) < 2:
            return None
        stack, step = list(header.shape[:-2]), -1 if self._transposed else 1
        rows, pairs = header.shape[-2:][::step]
        groups, remainder = divmod(2 * pairs, NVFP4_GROUP)
        scales, global_scale = (named_after(stem, ending, headers) for ending in ("_scale", self._global_ending))
        of_gate_and_up = [(*stack, 2), (*stack, 2, 1)] if stem.endswith("gate_up_proj") and step == 1 else []
        if (
            remainder
            or not is_stored(headers, scales, ("F8_E4M3",), (*stack, *(rows, groups)[::step]))
            or not is_stored(headers, global_scale, FLOATS, *one_each(stack), *of_gate_and_up)
        ):
            return None
        return stem, Packed((*stack, *(rows, 2 * pairs)[::step]), (name, scales, global_scale), self)

    def decode(self, *parts: Tensor) -> Tensor:
        pairs, scales = (part.T if self._transposed else part for part in parts[:2])
        global_scales = parts[2].float().reshape(-1, 1, 1)
        combined = self._combine(scales.float().unflatten(0, (len(global_scales), -1)), global_scales).flatten(0, 1)
        matrix = (_unpack(pairs).unflatten(1, (-1, NVFP4_GROUP)) * combined[..., None]).flatten(1)
        return matrix.T if self._transposed else matrix

    @abstractmethod
    def _combine(self, scales: Tensor, global_scales: Tensor) -> Tensor:
        """Return each group's step."""


class NVFP4(_TwoScaleFP4, GridCodec):
    """compressed-tensors' NVFP4 divides by the global scale."""

    name = description = "compressed-tensors NVFP4"
    step_factors = (1.0, 0.85, 0.92, 1.1, 1.22, 1.36, 1.5)  # at 1.5 the largest weight is a 4, with finer steps below
    _values_ending, _global_ending = "_packed", "_global_scale"

    def __init__(self, dtype: torch.dtype = torch.float32, group_size: int = NVFP4_GROUP) -> None:
        self.dtype, self.group_size = dtype, group_size

    def widest_steps(self, groups: Tensor) -> Tensor:
        return groups.abs().amax(-1, keepdim=True) / 6

    def storable(self, steps: Tensor) -> Tensor:
        """vLLM's Marlin kernel takes a subnormal scale for zero."""
        return steps.clamp(_LEAST_NORMAL_FLOAT8, LARGEST_FLOAT8).to(FLOAT8).float()

    def codes(self, ratios: Tensor) -> Tensor:
        sizes = ratios.clamp_(-6, 6).abs()
        spacing = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
        return ratios.div_(spacing).round_().mul_(spacing)

    def global_scales(self, largest_weights: Tensor) -> Tensor:
        """Put the largest step near the top of float8, by a power of two, so that every weight is exact in bfloat16."""
        room = LARGEST_FLOAT8 * 4 / largest_weights.clamp(min=2.0**-50)
        mantissas, _ = room.frexp()
        return room / (2 * mantissas)

    def stored(self, rows: int, columns: int) -> Stored:
        return {
            "weight_packed": (torch.uint8, (rows, columns // 2)),
            "weight_scale": (FLOAT8, (rows, columns // NVFP4_GROUP)),
            "weight_global_scale": (torch.float32, (1,)),
        }

    def encode(self, rounded: Rounded, global_scales: Tensor) -> dict[str, Tensor]:
        sizes = rounded.codes.abs()
        places = torch.minimum(torch.minimum(2 * sizes, sizes + 2), sizes / 2 + 4)  # in `_MAGNITUDES`
        return {
            "weight_packed": two_a_byte(places.add_(rounded.codes < 0, alpha=8)),
            "weight_scale": rounded.steps.to(FLOAT8),
            "weight_global_scale": global_scales[:, None],
        }

    def _combine(self, scales: Tensor, global_scales: Tensor) -> Tensor:
        return scales / global_scales


class ModelOptNVFP4(_TwoScaleFP4):
    """ModelOpt's NVFP4 has other names, and multiplies by the global scale."""

    name = description = "ModelOpt NVFP4"
    _values_ending, _global_ending = "", "_scale_2"

    def __init__(self, transposed: bool = False) -> None:
        """A `transposed` stack, as ModelOpt makes of Llama-4's experts, is packed and grouped down its columns."""
        self._transposed = transposed

    def _combine(self, scales: Tensor, global_scales: Tensor) -> Tensor:
        return scales * global_scales


def _unpack(pairs: Tensor) -> Tensor:
    magnitudes = to_device(torch.tensor(_MAGNITUDES), pairs.device)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2).int()
    return torch.cat([magnitudes, -magnitudes])[codes]
