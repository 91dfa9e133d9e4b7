"""Match one expert's hidden neurons to another's. Reordering them leaves an expert's function as it was."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from winnow.architecture.expert_weights import ExpertWeights


def alignment(weights: ExpertWeights, member: int, anchor: int) -> Tensor:
    """Return the order of the member's neurons that has the least total squared distance to the anchor's: [I]."""

    def neurons(expert: int) -> Tensor:
        down = weights["down"][expert].T
        return torch.cat([*weights["gate_up"][expert].split(len(down)), down], dim=1).float()

    # The squared norms are the same in any order, so only the inner products count.
    _, order = linear_sum_assignment((neurons(anchor) @ neurons(member).T).cpu().numpy(), maximize=True)
    return torch.from_numpy(order)
