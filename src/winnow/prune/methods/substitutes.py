"""Choose who takes a removed expert's tokens in a hash-routed layer, whose router has no next choice."""

import torch

from winnow.prune.checkpoint.plan import LayerPlan
from winnow.prune.observe.statistics import Statistics


def nearest_survivors(plan: LayerPlan, statistics: Statistics, count: int) -> dict[int, list[int]]:
    """Return, for each removed expert, the `count` survivors whose mean outputs are nearest to its.

    The expert that it was merged into comes first. Those that calibration never reached come last.
    """
    routed = statistics.count.cpu()
    means = statistics.output_sum.cpu() / routed.where(routed > 0, 1)[:, None]
    distance = torch.cdist(means, means).masked_fill(routed == 0, torch.inf)
    for group in plan.groups or []:
        distance[torch.tensor(group)[:, None], torch.tensor(group)] = -1
    keep = torch.tensor(plan.keep)
    nearest = keep[distance[:, keep].argsort(dim=1, stable=True)[:, :count]].tolist()
    return {expert: survivors for expert, survivors in enumerate(nearest) if expert not in plan.keep}
