"""Choose the experts that stay, from their scores."""

import torch
from torch import Tensor


def keep_best(scores: Tensor, kept: int, groups: int = 1) -> list[int]:
    """Return the ids of the `kept` best experts, ascending, as many from each router group. Ties keep the lower id."""
    by_group = scores.cpu().view(groups, -1)
    best = by_group.argsort(dim=1, descending=True, stable=True)[:, : kept // groups]
    first_ids = torch.arange(groups)[:, None] * by_group.shape[1]
    return sorted((best + first_ids).flatten().tolist())
