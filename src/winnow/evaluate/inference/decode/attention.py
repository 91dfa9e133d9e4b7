"""Register an attention for decode steps on a CPU, where much of a step goes into reading the cache."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

SKIPS_PADDING = "winnow_sdpa"

_ROWS = 12  # neighbours, whose prompts have similar lengths
_CHANGE_SCORES = ("position_bias", "softcap")  # arguments that are left to transformers


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> Any:
    """Attend as transformers' `sdpa` does. A decode step skips left padding, and reads each key and value once."""
    mask = attention_mask
    is_usual = all(kwargs.get(name) is None for name in _CHANGE_SCORES)
    if query.shape[2] > 1 or not is_usual or (mask is not None and mask.shape[:2] != (len(query), 1)):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    # The heads that share a key become one head's queries. torch's `enable_gqa` is several times slower in 16 bits.
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    if mask is None:
        output = scaled_dot_product_attention(grouped, key, value, scale=kwargs.get("scaling"))
    else:
        parts = zip(*(tensor.split(_ROWS) for tensor in (grouped, key, value, mask)), strict=True)
        output = torch.cat([_without_padding(*part, scale=kwargs.get("scaling")) for part in parts])
    return output.reshape(len(query), 1, query.shape[1], -1), None


def _without_padding(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *, scale: float | None) -> Tensor:
    start = int(mask.flatten(0, 2).any(0).byte().argmax()) if mask.dtype == torch.bool else 0
    return scaled_dot_product_attention(query, key[:, :, start:], value[:, :, start:], mask[..., start:], scale=scale)


AttentionInterface.register(SKIPS_PADDING, _attend)
AttentionMaskInterface.register(SKIPS_PADDING, sdpa_mask)
