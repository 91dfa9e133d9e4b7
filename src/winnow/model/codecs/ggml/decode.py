"""Decode ggml's block types on any device, and rescale their rows. Each layout undoes its namesake in `types`.

Letters: N blocks, G groups.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import IQ4_NL
from torch import Tensor

from winnow.model.codecs.ggml.blocks import constant
from winnow.model.codecs.ggml.codebooks import CodebookCodec, codebook_entries
from winnow.model.codecs.ggml.types import BLOCK_CODECS

# Where a block has its float16 units, if not in its first two bytes.
_UNITS = {"Q2_K": slice(80, 84), "Q3_K": slice(108, 110), "Q4_K": slice(4), "Q5_K": slice(4), "Q6_K": slice(208, 210)}


class _Numbers(NamedTuple):
    codes: Tensor  # [N, weights]
    steps: Tensor | None = None  # [N, G], as multiples of the first unit
    offsets: Tensor | None = None  # and of the second


def decode(name: str, rows: Tensor) -> Tensor:
    """Return the float32 weights [..., C] of rows [..., bytes] of that type."""
    blocks = _blocks(name, rows).flatten(0, -2)
    (codes, steps, offsets), units = _LAYOUTS[name](blocks), _units(name, blocks)
    steps = units if steps is None else steps * units[:, :1]
    values = codes.float().unflatten(1, (steps.shape[1], -1)).mul_(steps[..., None])
    if offsets is not None:
        values -= (offsets * units[:, 1:])[..., None]
    return values.view(*rows.shape[:-1], -1)


def rescaled(name: str, rows: Tensor, factors: Tensor) -> Tensor:
    """Return rows [..., bytes] whose weights are multiplied by the factors [...], as closely as float16 allows."""
    blocks = _blocks(name, rows).clone()
    units = _units(name, blocks) * factors[..., None, None]
    blocks[..., _UNITS.get(name, slice(2))] = units.half().view(torch.uint8)
    return blocks.flatten(-2)


def _blocks(name: str, rows: Tensor) -> Tensor:
    return rows.unflatten(-1, (-1, GGML_QUANT_SIZES[GGMLQuantizationType[name]][1]))


def _units(name: str, blocks: Tensor) -> Tensor:
    return blocks[..., _UNITS.get(name, slice(2))].contiguous().view(torch.float16).float()


def _bits(packed: Tensor, count: int, stride: int) -> Tensor:
    """Unpack numbers of `count` bits. A byte holds those that are `stride` apart."""
    runs = packed.unflatten(1, (-1, stride))
    return torch.stack([runs >> shift for shift in range(0, 8, count)], 2).flatten(1) & (1 << count) - 1


def _centred(numbers: Tensor, zero: int) -> Tensor:
    return numbers.view(torch.int8) - zero


def _q2_k(blocks: Tensor) -> _Numbers:
    return _Numbers(_bits(blocks[:, 16:80], 2, 32), blocks[:, :16] & 15, blocks[:, :16] >> 4)


def _q3_k(blocks: Tensor) -> _Numbers:
    high, low, low_steps, high_steps, _ = blocks.split([32, 64, 8, 4, 2], 1)
    steps = _bits(low_steps, 4, 8) | _bits(high_steps, 2, 4) << 4
    return _Numbers(_centred(_bits(low, 2, 32) | _bits(high, 1, 32) << 2, 4), _centred(steps, 32))


def _q4_k(blocks: Tensor) -> _Numbers:
    steps, offsets, late = blocks[:, 4:16].split(4, 1)
    return _Numbers(
        _bits(blocks[:, -128:], 4, 32),
        torch.cat([steps & 63, late & 15 | steps >> 6 << 4], 1),
        torch.cat([offsets & 63, late >> 4 | offsets >> 6 << 4], 1),
    )


def _q5_k(blocks: Tensor) -> _Numbers:
    low, *scales = _q4_k(blocks)
    return _Numbers(low | _bits(blocks[:, 16:48], 1, 32) << 4, *scales)


def _q6_k(blocks: Tensor) -> _Numbers:
    low, high, steps, _ = blocks.split([128, 64, 16, 2], 1)
    return _Numbers(_centred(_bits(low, 4, 64) | _bits(high, 2, 32) << 4, 32), steps.view(torch.int8))


def _iq4_nl(blocks: Tensor, first: int = 2) -> _Numbers:
    places = _bits(blocks[:, first:], 4, 16)
    return _Numbers(constant(IQ4_NL.kvalues, blocks.device).index_select(0, places.flatten().int()).view_as(places))


def _iq4_xs(blocks: Tensor) -> _Numbers:
    steps = _bits(blocks[:, 4:8], 4, 1) | _bits(blocks[:, 2:4], 2, 1) << 4
    return _Numbers(_iq4_nl(blocks, 8).codes, _centred(steps, 32))


def _q5_0(blocks: Tensor) -> _Numbers:
    return _Numbers(_centred(_bits(blocks[:, 6:], 4, 16) | _bits(blocks[:, 2:6], 1, 1) << 4, 16))


def _q8_0(blocks: Tensor) -> _Numbers:
    return _Numbers(blocks[:, 2:].view(torch.int8))


def _from_codebook(name: str, entries: Tensor, signs: Tensor, steps: Tensor) -> _Numbers:
    """Look up the entries, and the signs, each of which is a number for 8 weights."""
    book, patterns = _tables(name, entries.device)
    sizes = book.index_select(0, entries.flatten().int()).view(len(entries), -1)
    return _Numbers(sizes.mul_(patterns.index_select(0, signs.flatten().int()).view_as(sizes)), 2 * steps + 1)


@cache
def _tables(name: str, device: torch.device) -> tuple[Tensor, Tensor]:
    is_negative = torch.arange(256)[:, None] >> torch.arange(8) & 1
    if isinstance(codec := BLOCK_CODECS[name], CodebookCodec) and codec.has_even_signs:
        is_negative[:, 7] = is_negative[:, :7].sum(1) % 2
    return codebook_entries(name).to(device), (1 - 2.0 * is_negative).to(device)


def _signs_and_steps(groups: Tensor) -> tuple[Tensor, Tensor]:
    words = groups.contiguous().view(torch.int32).flatten(1)
    return torch.stack([words >> shift for shift in (0, 7, 14, 21)], 2) & 127, words >> 28 & 15


def _iq2_xxs(blocks: Tensor) -> _Numbers:
    entries, rest = blocks[:, 2:].unflatten(1, (8, 8)).split(4, 2)
    return _from_codebook("IQ2_XXS", entries, *_signs_and_steps(rest))


def _iq2_xs(blocks: Tensor) -> _Numbers:
    pairs = blocks[:, 2:66].contiguous().view(torch.int16)
    return _from_codebook("IQ2_XS", pairs & 511, pairs >> 9 & 127, _bits(blocks[:, 66:], 4, 1))


def _iq2_s(blocks: Tensor) -> _Numbers:
    _, low, signs, high, steps = blocks.split([2, 32, 32, 8, 8], 1)
    return _from_codebook("IQ2_S", low | _bits(high, 2, 1).int() << 8, signs, _bits(steps, 4, 1))


def _iq3_xxs(blocks: Tensor) -> _Numbers:
    return _from_codebook("IQ3_XXS", blocks[:, 2:66], *_signs_and_steps(blocks[:, 66:]))


def _iq3_s(blocks: Tensor) -> _Numbers:
    _, low, high, signs, steps = blocks.split([2, 64, 8, 32, 4], 1)
    return _from_codebook("IQ3_S", low | _bits(high, 1, 1).int() << 8, signs, _bits(steps, 4, 1))


_LAYOUTS: dict[str, Callable[[Tensor], _Numbers]] = {
    **{"IQ2_XXS": _iq2_xxs, "IQ2_XS": _iq2_xs, "IQ2_S": _iq2_s, "IQ3_XXS": _iq3_xxs, "IQ3_S": _iq3_s},
    **{"Q2_K": _q2_k, "Q3_K": _q3_k, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k},
    **{"IQ4_XS": _iq4_xs, "IQ4_NL": _iq4_nl, "Q5_0": _q5_0, "Q8_0": _q8_0},
}
