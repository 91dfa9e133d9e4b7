"""Decode quantised formats, each of which stores a matrix as several tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from winnow.architecture.config_edits import Config, sections
from winnow.errors import ModelFault
from winnow.formats.headers import Header
from winnow.tensors.names import DTYPES

_REMEDY = "Choose a checkpoint that is unquantised, or in block FP8, MXFP4 or compressed-tensors INT4."


@dataclass(frozen=True)
class Packed:
    """A Packed gives the shape of one of the model's tensors, and the stored tensors that hold it."""

    shape: tuple[int, ...]
    stored: tuple[str, ...]
    format: "Format | None" = None


class Format(ABC):
    name: str
    marker: str  # ends the name of one of each matrix's stored tensors

    @abstractmethod
    def describe(self, stem: str, headers: Mapping[str, Header]) -> tuple[str, Packed]:
        """Return the name and parts of the matrix, or stack of matrices, whose marked tensor is `stem` + `marker`."""

    @abstractmethod
    def decode(self, *parts: Tensor) -> Tensor:
        """Return one matrix, in float32."""


class BlockFP8(Format):
    """DeepSeek-V3's format stores float8 values and one scale per block. Blocks at the edges may be partial."""

    name, marker = "block FP8", "_scale_inv"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if not settings.get("weight_block_size") or settings.get("activation_scheme", "dynamic") != "dynamic":
            raise ModelFault(f"its FP8 is not by blocks with dynamic activations. {_REMEDY}")
        self._rows, self._columns = settings["weight_block_size"]
        self._powers_of_two = settings.get("scale_fmt") == "ue8m0"

    def describe(self, stem: str, headers: Mapping[str, Header]) -> tuple[str, Packed]:
        *stack, rows, columns = shape = headers[stem].shape
        scales = headers[stem + self.marker]
        expected = (*stack, -(-rows // self._rows), -(-columns // self._columns))
        if headers[stem].dtype != "F8_E4M3" or scales.shape != expected or scales.dtype not in ("F32", "BF16"):
            raise ModelFault(f"{stem} is not float8 with a scale per {self._rows} × {self._columns} block. {_REMEDY}")
        return stem, Packed(shape, (stem, stem + self.marker), self)

    def decode(self, *parts: Tensor) -> Tensor:
        values, scales = parts
        return values.float() * self._spread(scales, values.shape)

    def encode(self, matrix: Tensor, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        limit = torch.finfo(torch.float8_e4m3fn).max
        whole = pad(matrix.abs(), (0, -matrix.shape[1] % self._columns, 0, -matrix.shape[0] % self._rows))
        largest = whole.unflatten(1, (-1, self._columns)).unflatten(0, (-1, self._rows)).amax((1, 3))
        scales = torch.where(largest > 0, largest / limit, 1)
        scales = (scales.log2().ceil().exp2() if self._powers_of_two else scales).to(scale_dtype)
        return (matrix / self._spread(scales, matrix.shape)).clamp(-limit, limit).to(torch.float8_e4m3fn), scales

    def _spread(self, scales: Tensor, shape: torch.Size) -> Tensor:
        by_row = scales.float().repeat_interleave(self._columns, 1)[:, : shape[1]]
        return by_row.repeat_interleave(self._rows, 0)[: shape[0]]


class MXFP4(Format):
    """gpt-oss's format stores two E2M1 numbers a byte, low half first, and a power of two per 32, all transposed."""

    name, marker = "MXFP4", "_blocks"
    _MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)

    def describe(self, stem: str, headers: Mapping[str, Header]) -> tuple[str, Packed]:
        experts, rows, blocks, block_bytes = headers[stem + self.marker].shape
        return stem, Packed((experts, 2 * blocks * block_bytes, rows), (stem + self.marker, f"{stem}_scales"), self)

    def decode(self, *parts: Tensor) -> Tensor:
        blocks, scales = parts
        magnitudes = torch.tensor(self._MAGNITUDES, device=blocks.device)
        codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2).int()
        return (torch.cat([magnitudes, -magnitudes])[codes] * (scales.float() - 127).exp2()[..., None]).flatten(1).T


class PackedINT4(Format):
    """`pack-quantized` stores eight numbers a word, lowest first and offset by 8, with scales per group."""

    name, marker = "compressed-tensors INT4", "_packed"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        kinds = {(scheme.get("num_bits"), scheme.get("type", "int")) for scheme in schemes}
        if settings.get("format") != "pack-quantized" or kinds != {(4, "int")} or settings.get("transform_config"):
            raise ModelFault(f"its compressed-tensors format is not plain pack-quantized INT4. {_REMEDY}")

    def describe(self, stem: str, headers: Mapping[str, Header]) -> tuple[str, Packed]:
        if f"{stem}_g_idx" in headers:
            raise ModelFault(f"{stem} has its columns grouped by activation order. {_REMEDY}")
        rows, words = headers[stem + self.marker].shape
        endings = (self.marker, "_scale", "_shape", *(["_zero_point"] if f"{stem}_zero_point" in headers else []))
        return stem, Packed((rows, 8 * words), tuple(stem + ending for ending in endings), self)

    def decode(self, *parts: Tensor) -> Tensor:
        words, scales, _, *zero_points = parts
        values = self._unpack(words).unflatten(1, (scales.shape[1], -1))
        for packed_by_row in zero_points:
            values -= self._unpack(packed_by_row.T).T[: len(values), :, None]
        return (values * scales.float()[..., None]).flatten(1)

    @staticmethod
    def _unpack(words: Tensor) -> Tensor:
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
        return ((words[..., None] >> shifts) & 15).flatten(1) - 8


def find_format(config: Config) -> Format | None:
    settings = next(filter(None, (section.get("quantization_config") for section in sections(config))), None)
    if not settings:
        return None
    match settings.get("quant_method"):
        case "fp8":
            return BlockFP8(settings)
        case "mxfp4":
            return MXFP4()
        case "compressed-tensors":
            return PackedINT4(settings)
        case method:
            raise ModelFault(f"it is quantised with {method}, which is not supported. {_REMEDY}")


def group_tensors(headers: Mapping[str, Header], quantised: Format | None) -> dict[str, Packed]:
    """Return each of the model's tensors, by the name that it would have unquantised."""
    tensors = {}
    for name, header in headers.items():
        if header.dtype not in DTYPES:
            raise ModelFault(f"{name} is {header.dtype}. {_REMEDY}")
        if quantised and name.endswith(quantised.marker):
            try:
                plain_name, packed = quantised.describe(name.removesuffix(quantised.marker), headers)
                tensors[plain_name] = packed
            except (KeyError, ValueError) as error:
                raise ModelFault(f"{name} is not part of a {quantised.name} matrix. {_REMEDY}") from error
    used = {name for packed in tensors.values() for name in packed.stored}
    if missing := used - headers.keys():
        raise ModelFault(f"{min(missing)} is missing. Download or copy the model again.")
    return tensors | {name: Packed(header.shape, (name,)) for name, header in headers.items() if name not in used}
