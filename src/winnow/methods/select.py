"""From scores to survivors."""

import torch
from torch import Tensor


def keep_best(scores: Tensor, kept: int, groups: int = 1) -> list[int]:
    """The ids of the `kept` best experts, as many from each router group, ascending. In a tie the lower id stays."""
    by_group = scores.cpu().view(groups, -1)
    best = by_group.argsort(dim=1, descending=True, stable=True)[:, : kept // groups]
    first_ids = torch.arange(groups)[:, None] * by_group.shape[1]
    return sorted((best + first_ids).flatten().tolist())
