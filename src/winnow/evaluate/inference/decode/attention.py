"""Register an attention for decode steps, where much of a step goes into reading the cache."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

DECODE_ATTENTION = "winnow_sdpa"

_ROWS = 12  # neighbours, whose prompts have similar lengths
_CHANGE_SCORES = ("position_bias", "softcap")  # arguments that are left to transformers


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> Any:
    """Attend as transformers' `sdpa` does. A decode step reads each key and value once, and on a CPU skips padding."""
    mask = attention_mask
    is_usual = all(kwargs.get(name) is None for name in _CHANGE_SCORES)
    if query.shape[2] > 1 or not is_usual or (mask is not None and mask.shape[:2] != (len(query), 1)):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    # The heads that share a key become one head's queries. With a mask, transformers 5.17 copies the cache for each.
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    if mask is None or not query.is_cpu:  # an accelerator would have to wait for where the padding ends
        output = scaled_dot_product_attention(grouped, key, value, mask, scale=kwargs.get("scaling"))
    else:
        parts = zip(*(tensor.split(_ROWS) for tensor in (grouped, key, value, mask)), strict=True)
        output = torch.cat([_without_padding(*part, scale=kwargs.get("scaling")) for part in parts])
    return output.reshape(len(query), 1, query.shape[1], -1), None


def _without_padding(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *, scale: float | None) -> Tensor:
    start = int(mask.flatten(0, 2).any(0).byte().argmax()) if mask.dtype == torch.bool else 0
    return scaled_dot_product_attention(query, key[:, :, start:], value[:, :, start:], mask[..., start:], scale=scale)


AttentionInterface.register(DECODE_ATTENTION, _attend)
AttentionMaskInterface.register(DECODE_ATTENTION, sdpa_mask)
