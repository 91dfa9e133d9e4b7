"""A decode step's attention equals transformers' `sdpa`."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from winnow.evaluate.inference.decode.attention import DECODE_ATTENTION

ROWS, HEADS, COLUMNS = 15, 6, 20
PADDED = (torch.arange(COLUMNS) >= 2 + torch.arange(ROWS)[:, None])[:, None, None]
MASKS = {
    "none": None,
    "left padding": PADDED,
    "shared by the rows": PADDED[3:4],
    "for each head": PADDED & (torch.arange(COLUMNS) != 14 + torch.arange(HEADS)[:, None, None]),
    "added to the scores": torch.where(PADDED, 0.0, -1e9),
}


def assert_equals_stock(key_heads, mask, **options):
    generator = torch.Generator().manual_seed(0)
    shapes = [(ROWS, HEADS, 1, 8), (ROWS, key_heads, COLUMNS, 8), (ROWS, key_heads, COLUMNS, 4)]
    tensors = [torch.randn(shape, generator=generator) for shape in shapes]
    module = SimpleNamespace(num_key_value_groups=HEADS // key_heads)
    found, _ = AttentionInterface()[DECODE_ATTENTION](module, *tensors, mask, **options)
    assert_close(found, sdpa_attention_forward(module, *tensors, mask, **options)[0])


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("key_heads", [1, 2, HEADS])
def test_every_sharing_of_keys_and_every_mask_gives_the_stock_output(key_heads, mask):
    assert_equals_stock(key_heads, mask, scaling=0.7)


def test_a_bias_on_the_scores_is_applied():
    bias = torch.randn(ROWS, HEADS, 1, COLUMNS, generator=torch.Generator().manual_seed(1))
    assert_equals_stock(2, PADDED, position_bias=bias)
