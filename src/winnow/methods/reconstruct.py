"""`reconstruct`: remove the experts that the layer's output misses least."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from winnow.checkpoint.plan import LayerPlan
from winnow.methods.evidence import Evidence
from winnow.methods.layer_error import LayerError

# Where tokens pick groups, a removal moves them between groups, so the cheapest step can lead astray.
_GROUPED_BEAM = 4


class _Choice(NamedTuple):
    alive: Tensor  # [E]
    scores: Tensor  # [E]
    error: float


def reconstruct(evidence: Evidence, kept: int) -> LayerPlan:
    """Remove, one at a time, the expert that leaves the least mean of ‖change in output‖² / ‖residual stream‖².

    Unlike a score, this sees which expert the router picks instead, and that two experts cover for each other.
    The error is relative because every later layer reads the stream through a norm. An expert's score is the error
    that its removal would leave, at the last step where it could have gone.
    """
    layer, groups = evidence.probed, evidence.routing.groups
    error = LayerError(layer, evidence.routing)
    weight = (layer.share / layer.probe.stream_norm.clamp(min=1e-6) ** 2).double()
    protected = evidence.protected.to(weight.device)

    def successors(choice: _Choice) -> Iterator[_Choice]:
        alive, price = choice.alive, weight @ error.without_each(choice.alive)
        has_spare = (alive.view(groups, -1).sum(1) > kept // groups).repeat_interleave(len(alive) // groups)
        scores = torch.where(alive & has_spare, price, choice.scores)
        price = price.masked_fill(~(alive & has_spare) | protected, torch.inf)
        cheapest = len(alive) - 1 - price.flip(0).argsort(stable=True)[:width]  # in a tie, the lower id stays
        for expert in cheapest[price[cheapest].isfinite()]:
            yield _Choice(alive.index_fill(0, expert, False), scores, float(price[expert]))

    width = _GROUPED_BEAM if evidence.routing.top_groups < groups else 1
    beam = [_Choice(error.everyone, weight.new_zeros(len(protected)), 0.0)]
    for _ in range(len(protected) - kept):
        distinct = {tuple(own.alive.tolist()): own for choice in beam for own in successors(choice)}
        beam = sorted(distinct.values(), key=lambda choice: choice.error)[:width]
    return LayerPlan(keep=beam[0].alive.nonzero()[:, 0].tolist(), scores=beam[0].scores.tolist(), error=beam[0].error)
