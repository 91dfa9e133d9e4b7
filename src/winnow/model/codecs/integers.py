"""Define the integer codecs, which pack numbers into 32-bit words and have a scale per group of columns."""

import torch
from torch import Tensor

from winnow.model.codecs.base import FLOATS, Codec, Headers, Packed, is_stored, pieces
from winnow.model.codecs.grid import GridCodec, Rounded, Stored, two_a_byte

BITS = (4, 8)
_WORDS = ("I32",)


class _Integers(Codec):
    _label: str

    def __init__(self, bits: int, group_size: int | None, is_reordered: bool = False) -> None:
        """A `group_size` of None or -1 gives each row one scale. Reordered columns need a `g_idx` for their groups."""
        self.bits, self.group_size = bits, None if group_size == -1 else group_size
        self.name = f"{self._label} INT{bits}"
        self.description = f"{self.name} in groups of {self.group_size or 'a row'}"
        self.description += " with g_idx" if is_reordered else ""
        self._per_word, self._is_reordered = 32 // bits, is_reordered

    def _has_order(self, headers: Headers, name: str, shape: tuple[int, ...]) -> bool:
        """Return whether `g_idx` is as it should be."""
        if name in headers:
            return is_stored(headers, name, ("I32", "I64"), shape)
        return not (self._is_reordered and self.group_size)

    def _unpack(self, words: Tensor) -> Tensor:
        """Return the unsigned numbers along the last axis, each word's lowest first."""
        shifts = torch.arange(0, 32, self.bits, dtype=torch.int32, device=words.device)
        return ((words[..., None] >> shifts) & (2**self.bits - 1)).flatten(-2)

    def _scaled(self, values: Tensor, zeros: Tensor | int, scales: Tensor, groups: Tensor | None = None) -> Tensor:
        """Return the matrix. `zeros` and `scales` are [rows, groups], and `groups` holds each column's group."""
        rows, columns = values.shape
        size = min(self.group_size or columns, columns)
        if groups is None and columns % size == 0:  # the usual case needs no scale per element
            offsets = zeros[..., None] if isinstance(zeros, Tensor) else zeros
            return ((values.reshape(rows, -1, size) - offsets) * scales.float()[..., None]).reshape(rows, columns)
        in_order = torch.arange(columns, device=values.device) // size
        # compressed-tensors leaves -1 where it did not reorder the columns.
        groups = in_order if groups is None else torch.where(groups.min() < 0, in_order, groups)
        return (values - (zeros[:, groups] if isinstance(zeros, Tensor) else zeros)) * scales.float()[:, groups]


class PackQuantized(_Integers):
    """compressed-tensors packs the values of a row together, and the zero points of a column."""

    _label = "compressed-tensors"

    def __init__(self, bits: int, group_size: int | None, symmetric: bool, is_reordered: bool) -> None:
        super().__init__(bits, group_size, is_reordered)
        self.symmetric = symmetric
        self.description += "" if symmetric else " with zero points"

    def describe(self, name: str, headers: Headers) -> tuple[str, Packed] | None:
        stem = name.removesuffix("_packed")
        if stem == name or headers[name].dtype not in _WORDS or len(headers[name].shape) < 2:
            return None
        *stack, rows, words = headers[name].shape
        columns = words * self._per_word
        groups = pieces(columns, self.group_size)
        scales, zeros, order = f"{stem}_scale", f"{stem}_zero_point", f"{stem}_g_idx"
        has_zeros = is_stored(headers, zeros, _WORDS, (*stack, pieces(rows, self._per_word), groups))
        if (
            not is_stored(headers, scales, FLOATS, (*stack, rows, groups))
            or not (zeros not in headers if self.symmetric else has_zeros)
            or not self._has_order(headers, order, (*stack, columns))
        ):
            return None
        parts = tuple(part for part in (name, scales, zeros, order) if part in headers)
        return stem, Packed((*stack, rows, columns), parts, self, attached=(f"{stem}_shape",))

    def decode(self, *parts: Tensor) -> Tensor:
        words, scales, *rest = parts
        zeros = 2 ** (self.bits - 1) if self.symmetric else self._unpack(rest.pop(0).T).T[: len(words)]
        return self._scaled(self._unpack(words), zeros, scales, *rest)


class _Symmetric(PackQuantized, GridCodec):
    """Writes integers with a scale for each group and no zero point."""

    def __init__(self, dtype: torch.dtype, group_size: int | None) -> None:
        super().__init__(self.bits, group_size, symmetric=True, is_reordered=False)
        self.dtype = dtype

    def stored(self, rows: int, columns: int) -> Stored:
        return {
            "weight_packed": (torch.int32, (rows, columns // self._per_word)),
            "weight_scale": (self.dtype, (rows, pieces(columns, self.group_size))),
            "weight_shape": (torch.int64, (2,)),
        }

    def encode(self, rounded: Rounded, global_scales: Tensor) -> dict[str, Tensor]:
        codes, steps, _ = rounded
        unsigned = codes + 2 ** (self.bits - 1)
        packed = two_a_byte(unsigned) if self.bits == 4 else unsigned.to(torch.uint8).contiguous()
        return {
            "weight_packed": packed.view(torch.int32),
            "weight_scale": steps.to(self.dtype),
            "weight_shape": torch.tensor(codes.shape[1:]).repeat(len(codes), 1),
        }


class INT4(_Symmetric):
    """INT4 has the integers from −8 to 7."""

    step_factors = (1.0, 0.94, 0.88, 0.82, 0.76)
    bits = 4

    def widest_steps(self, groups: Tensor) -> Tensor:
        return torch.maximum(groups.amax(-1, keepdim=True) / 7, groups.amin(-1, keepdim=True) / -8)

    def storable(self, steps: Tensor) -> Tensor:
        """Keep 5 bits of each step, so that it times a code is exact in bfloat16, in which the runtimes decode."""
        mantissas, exponents = steps.frexp()
        return super().storable(torch.ldexp((mantissas * 32).round() / 32, exponents))

    def codes(self, ratios: Tensor) -> Tensor:
        return ratios.round_().clamp_(-8, 7)


class INT8(_Symmetric):
    """INT8 has the integers from −127 to 127."""

    bits = 8

    def widest_steps(self, groups: Tensor) -> Tensor:
        return groups.abs().amax(-1, keepdim=True) / 127

    def codes(self, ratios: Tensor) -> Tensor:
        return ratios.round_().clamp_(-127, 127)


class GPTQ(_Integers):
    """GPTQ stores a matrix transposed. It packs the values of an output together, and the zero points of a group."""

    _label = "GPTQ"

    def __init__(self, bits: int, group_size: int | None, is_reordered: bool, zeros_are_lowered: bool) -> None:
        super().__init__(bits, group_size, is_reordered)
        # The first version stores each zero point less 1. GPTQModel subtracts from whole words, so this adds to them.
        self._added = sum(1 << shift for shift in range(0, 32, bits)) if zeros_are_lowered else 0

    def describe(self, name: str, headers: Headers) -> tuple[str, Packed] | None:
        if not _is_qweight(name, headers):
            return None
        module, (words, rows) = name.removesuffix(".qweight"), headers[name].shape
        columns, order = words * self._per_word, f"{module}.g_idx"
        if not _has_grid(headers, module, pieces(columns, self.group_size), rows, self._per_word):
            return None
        if not self._has_order(headers, order, (columns,)):
            return None
        parts = tuple(part for part in (name, f"{module}.qzeros", f"{module}.scales", order) if part in headers)
        return f"{module}.weight", Packed((rows, columns), parts, self)

    def decode(self, *parts: Tensor) -> Tensor:
        words, zeros, scales, *order = parts
        return self._scaled(self._unpack(words.T), self._unpack(zeros + self._added).T, scales.T, *order)


class AWQ(_Integers):
    """AWQ's GEMM format stores a matrix transposed, and packs outputs 0, 2, 4, 6, 1, 3, 5 and 7 into a word."""

    _label = "AWQ"

    def describe(self, name: str, headers: Headers) -> tuple[str, Packed] | None:
        if not _is_qweight(name, headers):
            return None
        module, (columns, words) = name.removesuffix(".qweight"), headers[name].shape
        rows = words * self._per_word
        if not _has_grid(headers, module, pieces(columns, self.group_size), rows, self._per_word):
            return None
        return f"{module}.weight", Packed((rows, columns), (name, f"{module}.qzeros", f"{module}.scales"), self)

    def decode(self, *parts: Tensor) -> Tensor:
        values, zeros = (self._unpack(words).unflatten(1, (-1, 2, 4)).mT.flatten(1).T for words in parts[:2])
        return self._scaled(values.contiguous(), zeros, parts[2].T)


def _is_qweight(name: str, headers: Headers) -> bool:
    return name.endswith(".qweight") and headers[name].dtype in _WORDS and len(headers[name].shape) == 2


def _has_grid(headers: Headers, module: str, groups: int, rows: int, per_word: int) -> bool:
    """Return whether a GPTQ or AWQ matrix has a scale and a zero point for each group of each row."""
    has_zeros = rows % per_word == 0 and is_stored(headers, f"{module}.qzeros", _WORDS, (groups, rows // per_word))
    return has_zeros and is_stored(headers, f"{module}.scales", FLOATS, (groups, rows))
