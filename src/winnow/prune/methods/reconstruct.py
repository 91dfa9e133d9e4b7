"""Remove the experts whose loss changes the layer's output least. This is the method `reconstruct`."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from winnow.prune.checkpoint.plan import LayerPlan
from winnow.prune.methods.evidence import Evidence
from winnow.prune.methods.layer_error import LayerError

# Where tokens pick groups, a removal moves them between groups, so the best single step can end badly.
_GROUPED_BEAM = 4
# An attention sink's stream is hundreds of times the usual size, and all later tokens depend on it. Relative to that
# size, losing the one expert that makes it would look harmless.
_LARGEST_STREAM = 4  # times the median


class _Candidate(NamedTuple):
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
    norms = layer.probe.stream_norm
    weight = (layer.share / norms.minimum(_LARGEST_STREAM * norms.median()).clamp(min=1e-6) ** 2).double()
    width = _GROUPED_BEAM if evidence.routing.top_groups < groups else 1

    def successors(candidate: _Candidate, errors: Tensor) -> Iterator[_Candidate]:
        alive = candidate.alive
        has_spare = (alive.view(groups, -1).sum(1) > kept // groups).repeat_interleave(len(alive) // groups)
        scores = torch.where(alive & has_spare, errors, candidate.scores)
        errors = errors.masked_fill(~(alive & has_spare) | evidence.protected, torch.inf)
        best = len(alive) - 1 - errors.flip(0).argsort(stable=True)[:width]  # in a tie, the lower id stays
        for expert in best[errors[best].isfinite()]:
            yield _Candidate(alive.index_fill(0, expert, False), scores, float(errors[expert]))

    experts = len(evidence.protected)
    beam = [_Candidate(torch.ones(experts, dtype=torch.bool), torch.zeros(experts, dtype=torch.float64), 0.0)]
    for _ in range(experts - kept):
        # The device only computes the errors. The host chooses among them, so it waits for the device once a step.
        masks = torch.stack([candidate.alive for candidate in beam]).to(weight.device)
        beam_errors = torch.stack([weight @ error.without_each(alive) for alive in masks]).cpu()
        candidates = chain.from_iterable(map(successors, beam, beam_errors))
        distinct = {tuple(candidate.alive.tolist()): candidate for candidate in candidates}
        beam = sorted(distinct.values(), key=lambda candidate: candidate.error)[:width]
    return LayerPlan(keep=beam[0].alive.nonzero()[:, 0].tolist(), scores=beam[0].scores.tolist(), error=beam[0].error)
