"""Discount frequent tokens in a model's first layers, where a token's identity decides its experts.

A refit learns to make up for a removed expert on the tokens that it sees often, and can't on the others. Rare tokens
also carry more of a text's meaning. Deeper layers work on context, so the discount fades with depth.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from winnow.data.tokens import Tokens

# Of the frequency, in layer 0. Choosing experts gains from a stronger discount than fitting them.
PLAN_EXPONENT, REFIT_EXPONENT = 1.0, 0.5
_RARE_ONCE_IN = 8192  # tokens; so a larger calibration set discounts no more than a small one


def token_frequencies(parts: Sequence[Tokens]) -> list[Tensor]:
    """Return how often each position's token occurs in all parts: [sequences, length] each, and 1 where it is rare."""
    ids = torch.cat([part.input_ids[part.attention_mask.bool()] for part in parts])
    counts = ids.bincount(minlength=1) * min(1.0, _RARE_ONCE_IN / max(1, len(ids)))
    frequencies = [counts[part.input_ids * part.attention_mask].clamp(min=1) for part in parts]
    for part in frequencies:
        part[:, 0] = 1  # every later token attends to the first
    return frequencies


def discounted(weights: Tensor, frequencies: Tensor, layer: int, first_exponent: float) -> Tensor:
    """Divide the weights by a power of the frequencies, which is `first_exponent` in layer 0 and then falls."""
    return weights / frequencies ** (first_exponent / (1 + first_exponent * layer / 2))
