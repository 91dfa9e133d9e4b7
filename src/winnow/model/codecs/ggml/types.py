"""List ggml's block types, each with the layout of its bytes and the scales that are tried for it."""

from itertools import product

import torch
from gguf.quants import IQ4_NL
from torch import Tensor

from winnow.model.codecs.ggml.blocks import Block, OffsetCodec, SignedCodec
from winnow.model.codecs.ggml.codebooks import CodebookCodec


def _bits(numbers: Tensor, first: int, count: int, stride: int) -> Tensor:
    """Pack `count` bits of each number, from bit `first` on. A byte holds those of numbers that are `stride` apart."""
    fields = (numbers >> first & (1 << count) - 1).to(torch.uint8).unflatten(-1, (-1, 8 // count, stride))
    shifts = torch.arange(0, 8, count, dtype=torch.uint8, device=numbers.device)[:, None]
    return (fields << shifts).sum(-2, dtype=torch.uint8).flatten(-2)


def _signed(numbers: Tensor) -> Tensor:
    """Return numbers that count from -128 in two's complement."""
    return numbers ^ 128


def _six_bit_pairs(block: Block) -> Tensor:
    """Return the 12 bytes in which Q4_K and Q5_K keep 8 steps and 8 offsets."""
    (steps, late_steps), (offsets, late_offsets) = block.steps.split(4, -1), block.offsets.split(4, -1)
    early = torch.cat([steps | late_steps >> 4 << 6, offsets | late_offsets >> 4 << 6], -1)
    return torch.cat([early, late_steps & 15 | late_offsets << 4], -1)


def _q2_k(block: Block) -> list[Tensor]:
    return [block.steps | block.offsets << 4, _bits(block.codes, 0, 2, 32), block.step_unit, block.offset_unit]


def _q3_k(block: Block) -> list[Tensor]:
    steps = [_bits(block.steps, 0, 4, 8), _bits(block.steps, 4, 2, 4)]
    return [_bits(block.codes, 2, 1, 32), _bits(block.codes, 0, 2, 32), *steps, block.step_unit]


def _q4_k(block: Block) -> list[Tensor]:
    return [block.step_unit, block.offset_unit, _six_bit_pairs(block), _bits(block.codes, 0, 4, 32)]


def _q5_k(block: Block) -> list[Tensor]:
    *scales, low = _q4_k(block)
    return [*scales, _bits(block.codes, 4, 1, 32), low]


def _q6_k(block: Block) -> list[Tensor]:
    return [_bits(block.codes, 0, 4, 64), _bits(block.codes, 4, 2, 32), _signed(block.steps), block.step_unit]


def _iq4_xs(block: Block) -> list[Tensor]:
    return [block.step_unit, _bits(block.steps, 4, 2, 1), _bits(block.steps, 0, 4, 1), _bits(block.codes, 0, 4, 16)]


def _iq4_nl(block: Block) -> list[Tensor]:
    return [block.step_unit, _bits(block.codes, 0, 4, 16)]


def _q5_0(block: Block) -> list[Tensor]:
    return [block.step_unit, _bits(block.codes, 4, 1, 1), _bits(block.codes, 0, 4, 16)]


def _q8_0(block: Block) -> list[Tensor]:
    return [block.step_unit, _signed(block.codes + 1)]  # ggml's kernels take no -128


def _entries(block: Block, width: int, first: int = 0, count: int = 8) -> Tensor:
    """Pack some bits of the index of each entry of a codebook."""
    return _bits(block.codes[..., ::width], 1 + first, count, 1)


def _signs(block: Block) -> Tensor:
    return _bits(block.codes, 0, 1, 1)


def _signs_and_steps(block: Block) -> Tensor:
    """Return the 4 bytes [..., groups, 4] that hold 7 of every 8 signs of a group, and then its step."""
    signs = _signs(block).unflatten(-1, (-1, 4)) & 127
    fields = [*signs.unbind(-1), block.steps]
    return torch.stack([fields[byte] >> byte | fields[byte + 1] << 7 - byte for byte in range(4)], -1)


def _iq2_xxs(block: Block) -> list[Tensor]:
    groups = torch.cat([_entries(block, 8).unflatten(-1, (-1, 4)), _signs_and_steps(block)], -1)
    return [block.step_unit, groups.flatten(-2)]


def _iq2_xs(block: Block) -> list[Tensor]:
    pairs = torch.stack([_entries(block, 8), _entries(block, 8, 8) | _signs(block) << 1], -1)
    return [block.step_unit, pairs.flatten(-2), _bits(block.steps, 0, 4, 1)]


def _iq2_s(block: Block) -> list[Tensor]:
    return [block.step_unit, _entries(block, 8), _signs(block), _entries(block, 8, 8, 2), _bits(block.steps, 0, 4, 1)]


def _iq3_xxs(block: Block) -> list[Tensor]:
    return [block.step_unit, _entries(block, 4), _signs_and_steps(block).flatten(-2)]


def _iq3_s(block: Block) -> list[Tensor]:
    return [block.step_unit, _entries(block, 4), _entries(block, 4, 8, 1), _signs(block), _bits(block.steps, 0, 4, 1)]


def _spread(first: float, last: float, count: int) -> tuple[float, ...]:
    return tuple(first + (last - first) * place / (count - 1) for place in range(count))


def _cuts(least: float, most: float, count: int) -> tuple[tuple[float, ...], ...]:
    return tuple(product(_spread(least, most, count), repeat=2))


# A first try puts the largest weight on a code, since a lone huge weight must be stored exactly.
_ODD, _IQ4_TRIES = range(1, 32, 2), (-127, *_spread(-119, -145, 6), *_spread(113, 128, 4))
_CODECS = (
    CodebookCodec("IQ2_XXS", _iq2_xxs, 32, _ODD, _spread(3, 4.2, 4), has_even_signs=True),
    CodebookCodec("IQ2_XS", _iq2_xs, 16, _ODD, _spread(3, 4.6, 4), has_even_signs=True),
    CodebookCodec("IQ2_S", _iq2_s, 16, _ODD, _spread(3, 4.4, 4), has_even_signs=False),
    OffsetCodec("Q2_K", _q2_k, 16, range(16), _cuts(0, 0.2, 4), top=3),
    CodebookCodec("IQ3_XXS", _iq3_xxs, 32, _ODD, _spread(7, 10, 4), has_even_signs=True),
    CodebookCodec("IQ3_S", _iq3_s, 32, _ODD, _spread(7, 9.5, 4), has_even_signs=False),
    SignedCodec("Q3_K", _q3_k, 16, range(-32, 32), (-4, *_spread(-3.6, -5.1, 6), 3, 3.5, 4), range(-4, 4)),
    SignedCodec("IQ4_XS", _iq4_xs, 32, range(-32, 32), _IQ4_TRIES, IQ4_NL.kvalues),
    OffsetCodec("Q4_K", _q4_k, 32, range(64), ((0, 0), *_cuts(-0.01, 0.05, 4)), top=15),
    OffsetCodec("Q5_K", _q5_k, 32, range(64), ((0, -1 / 30), *_cuts(-0.03, 0.015, 4)), top=31),
    SignedCodec("Q6_K", _q6_k, 16, range(-128, 128), _spread(-29, -33, 10), range(-32, 32)),
    # These take rows that 256 does not divide.
    SignedCodec("IQ4_NL", _iq4_nl, 32, None, _IQ4_TRIES, IQ4_NL.kvalues),
    SignedCodec("Q5_0", _q5_0, 32, None, _spread(-15, -17, 8), range(-16, 16)),
    SignedCodec("Q8_0", _q8_0, 32, None, _spread(127, 124, 4), range(-127, 128)),
)
BLOCK_CODECS = {codec.name: codec for codec in _CODECS}
