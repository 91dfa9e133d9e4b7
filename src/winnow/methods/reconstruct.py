"""`reconstruct`: remove the experts that the layer's output misses least."""

import torch

from winnow.checkpoint.plan import LayerPlan
from winnow.methods.evidence import Evidence
from winnow.methods.layer_error import LayerError


def reconstruct(evidence: Evidence, kept: int) -> LayerPlan:
    """Remove, one at a time, the expert that leaves the least mean of ‖change in output‖² / ‖residual stream‖².

    Unlike a score, this sees which expert the router picks instead, and that two experts cover for each other.
    The error is relative because every later layer reads the stream through a norm. An expert's score is the error
    that its removal would leave, at the last step where it could have gone.
    """
    layer, groups = evidence.probed, evidence.routing.groups
    error = LayerError(layer, evidence.routing)
    weight = (layer.share / layer.probe.stream_norm.clamp(min=1e-6) ** 2).double()
    alive, protected = error.everyone.clone(), evidence.protected.to(weight.device)
    scores = weight.new_zeros(len(alive))
    for _ in range(len(alive) - kept):
        price = weight @ error.without_each(alive)
        has_spare = (alive.view(groups, -1).sum(1) > kept // groups).repeat_interleave(len(alive) // groups)
        scores = torch.where(alive & has_spare, price, scores)
        price = price.masked_fill(~(alive & has_spare) | protected, torch.inf)
        removed = len(alive) - 1 - price.flip(0).argmin()  # in a tie, the lower id stays
        alive[removed] = False
    return LayerPlan(keep=alive.nonzero()[:, 0].tolist(), scores=scores.tolist(), error=float(scores[removed]))
