"""Define the number formats: their values, their scales, and how compressed-tensors stores them.

A matrix is its codes times a step, which is the same within each group of a row's columns.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from torch import Tensor

from winnow.model.architecture.config_edits import Config

Stored = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # types and shapes, by the last part of a tensor's name

_FLOAT8 = torch.float8_e4m3fn
_LARGEST_FLOAT8, _LEAST_NORMAL_FLOAT8 = 448.0, 2.0**-6


@dataclass(frozen=True)
class Scheme(ABC):
    """A scheme rounds matrices to one format."""

    dtype: torch.dtype  # the model's, to which the runtimes convert scales
    group_size: int | None  # None for one step a row

    preset: ClassVar[str]
    packing: ClassVar[str]
    step_factors: ClassVar[tuple[float, ...]] = (1.0,)  # multiples of `widest_steps` that are worth a try

    @abstractmethod
    def widest_steps(self, groups: Tensor, axis: int) -> Tensor:
        """Return the least step that clips nothing along the axis."""

    @abstractmethod
    def codes(self, ratios: Tensor) -> Tensor:
        """Return the format's values nearest to weights that were divided by their steps. It may overwrite them."""

    @abstractmethod
    def stored(self, rows: int, columns: int) -> Stored:
        """Describe the tensors that hold a matrix."""

    @abstractmethod
    def pack(self, codes: Tensor, steps: Tensor, global_scales: Tensor) -> dict[str, Tensor]:
        """Return the tensors that hold a batch of matrices, each with the batch as its first axis.

        `codes` is [matrices, rows, columns], `steps` [matrices, rows, groups] and `global_scales` [matrices].
        """

    def global_scales(self, largest_weights: Tensor) -> Tensor:
        """Return what each matrix is multiplied by before it is rounded, given the size of its largest weight."""
        return torch.ones_like(largest_weights)

    def storable(self, steps: Tensor) -> Tensor:
        """Return the nearest steps above zero that can be stored."""
        limits = torch.finfo(self.dtype)
        return steps.clamp(min=max(limits.tiny * limits.eps, 2.0**-60)).to(self.dtype).float()

    def group_config(self) -> QuantizationScheme:
        """Return compressed-tensors' description."""
        scheme = preset_name_to_scheme(self.preset, ["Linear"])
        assert scheme.weights
        scheme.weights.group_size, scheme.format = self.group_size, self.packing
        return scheme

    def as_json(self) -> Config:
        return {"preset": self.preset, "group_size": self.group_size}


class FP8(Scheme):
    """FP8 has a scale a row. vLLM's experts take FP8 weights only with FP8 inputs, which it scales token by token."""

    preset, packing = "FP8_DYNAMIC", "float-quantized"

    def widest_steps(self, groups: Tensor, axis: int) -> Tensor:
        return groups.abs().amax(axis, keepdim=True) / _LARGEST_FLOAT8

    def codes(self, ratios: Tensor) -> Tensor:
        return ratios.clamp_(-_LARGEST_FLOAT8, _LARGEST_FLOAT8).to(_FLOAT8).float()

    def stored(self, rows: int, columns: int) -> Stored:
        return {"weight": (_FLOAT8, (rows, columns)), "weight_scale": (self.dtype, (rows, 1))}

    def pack(self, codes: Tensor, steps: Tensor, global_scales: Tensor) -> dict[str, Tensor]:
        return {"weight": codes.to(_FLOAT8), "weight_scale": steps.to(self.dtype)}


class INT4(Scheme):
    """INT4 has the integers from −8 to 7, with a scale for each group and no zero point."""

    preset, packing = "W4A16", "pack-quantized"
    step_factors = (1.0, 0.94, 0.88, 0.82, 0.76)

    def widest_steps(self, groups: Tensor, axis: int) -> Tensor:
        return torch.maximum(groups.amax(axis, keepdim=True) / 7, groups.amin(axis, keepdim=True) / -8)

    def storable(self, steps: Tensor) -> Tensor:
        """Keep 5 bits of each step, so that it times a code is exact in bfloat16, in which the runtimes decode."""
        mantissas, exponents = steps.frexp()
        return super().storable(torch.ldexp((mantissas * 32).round() / 32, exponents))

    def codes(self, ratios: Tensor) -> Tensor:
        return ratios.round_().clamp_(-8, 7)

    def stored(self, rows: int, columns: int) -> Stored:
        assert self.group_size
        return {
            "weight_packed": (torch.int32, (rows, columns // 8)),
            "weight_scale": (self.dtype, (rows, columns // self.group_size)),
            "weight_shape": (torch.int64, (2,)),
        }

    def pack(self, codes: Tensor, steps: Tensor, global_scales: Tensor) -> dict[str, Tensor]:
        return {
            "weight_packed": _two_a_byte(codes + 8).view(torch.int32),
            "weight_scale": steps.to(self.dtype),
            "weight_shape": torch.tensor(codes.shape[1:]).repeat(len(codes), 1),
        }


class NVFP4(Scheme):
    """NVFP4 has E2M1 numbers, with a float8 scale for every 16 that is divided by the matrix's global scale."""

    preset, packing = "NVFP4A16", "nvfp4-pack-quantized"
    step_factors = (1.0, 0.85, 0.92, 1.1, 1.22, 1.36, 1.5)  # at 1.5 the largest weight is a 4, with finer steps below

    def widest_steps(self, groups: Tensor, axis: int) -> Tensor:
        return groups.abs().amax(axis, keepdim=True) / 6

    def storable(self, steps: Tensor) -> Tensor:
        """vLLM's Marlin kernel takes a subnormal scale for zero."""
        return steps.clamp(_LEAST_NORMAL_FLOAT8, _LARGEST_FLOAT8).to(_FLOAT8).float()

    def codes(self, ratios: Tensor) -> Tensor:
        sizes = ratios.clamp_(-6, 6).abs()
        spacing = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
        return ratios.div_(spacing).round_().mul_(spacing)

    def stored(self, rows: int, columns: int) -> Stored:
        return {
            "weight_packed": (torch.uint8, (rows, columns // 2)),
            "weight_scale": (_FLOAT8, (rows, columns // 16)),
            "weight_global_scale": (torch.float32, (1,)),
        }

    def pack(self, codes: Tensor, steps: Tensor, global_scales: Tensor) -> dict[str, Tensor]:
        sizes = codes.abs()
        places = torch.minimum(torch.minimum(2 * sizes, sizes + 2), sizes / 2 + 4)  # among 0, 0.5, 1, 1.5, 2, 3, 4, 6
        return {
            "weight_packed": _two_a_byte(places.add_(codes < 0, alpha=8)),
            "weight_scale": steps.to(_FLOAT8),
            "weight_global_scale": global_scales[:, None],
        }

    def global_scales(self, largest_weights: Tensor) -> Tensor:
        """Put the largest step near the top of float8, by a power of two, so that every weight is exact in bfloat16."""
        room = _LARGEST_FLOAT8 * 4 / largest_weights.clamp(min=2.0**-50)
        mantissas, _ = room.frexp()
        return room / (2 * mantissas)


def _two_a_byte(numbers: Tensor) -> Tensor:
    """Pack whole numbers below 16 along the last axis, the low half first. The library's packers wait for the host."""
    return numbers[..., 0::2].add(numbers[..., 1::2], alpha=16).to(torch.uint8).contiguous()
