"""Match one expert's hidden neurons to another's. Reordering them leaves an expert's function as it was."""

from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from winnow.model.architecture.expert_weights import ExpertWeights


def align_groups(weights: ExpertWeights, groups: Mapping[int, Sequence[int]]) -> Tensor:
    """Return each expert's order of neurons that has the least total squared distance to its anchor's: [E, I].

    `groups` gives the members by their anchor. Each assignment is solved on one of the host's cores, while the device
    goes on to the next pair.
    """
    experts, _, width = weights["down"].shape
    orders = torch.arange(width, dtype=torch.int32).repeat(experts, 1)

    def neurons(expert: int) -> Tensor:
        return torch.cat([*weights["gate_up"][expert].split(width), weights["down"][expert].T], dim=1).float()

    def assign(member: int, similarity: Tensor) -> None:
        orders.numpy()[member] = linear_sum_assignment(similarity.numpy(), maximize=True)[1]

    pairs = [(anchor, member) for anchor, members in groups.items() for member in members if member != anchor]
    threads = torch.get_num_threads()
    running: deque[Future[None]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for anchor, member in pairs:
            # The squared norms are the same in any order, so only the inner products count.
            running.append(pool.submit(assign, member, (neurons(anchor) @ neurons(member).T).cpu()))
            if len(running) > threads:  # which bounds the matrices that wait in memory
                running.popleft().result()
        for assignment in running:
            assignment.result()
    return orders
