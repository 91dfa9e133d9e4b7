"""Register an attention that skips left padding. On a CPU, most of a decode step goes into reading the cache."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

SKIPS_PADDING = "winnow_sdpa"

_ROWS = 12  # neighbours, whose prompts have similar lengths


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> Any:
    mask = attention_mask
    if mask is None or query.shape[2] > 1 or len(mask) != len(query):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    outputs = []
    for queries, keys, values, masks in zip(*(t.split(_ROWS) for t in (query, key, value, mask)), strict=True):
        start = int(masks.flatten(0, 2).any(0).byte().argmax())
        unpadded = (keys[:, :, start:], values[:, :, start:], masks[..., start:])
        outputs.append(sdpa_attention_forward(module, queries, *unpadded, **kwargs)[0])
    return torch.cat(outputs), None


AttentionInterface.register(SKIPS_PADDING, _attend)
AttentionMaskInterface.register(SKIPS_PADDING, sdpa_mask)
