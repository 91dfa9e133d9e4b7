"""Measure how far a smaller model's next-token distribution is from the original's."""

from collections.abc import Mapping

import torch
from torch import Tensor

from winnow.data.tokens import Tokens
from winnow.progress import progress
from winnow.runtime.memory import HEAD_TOKENS, fidelity_demand
from winnow.runtime.runner import LayerRunner


def final_states(runner: LayerRunner, sources: Mapping[str, Tokens], description: str) -> dict[str, Tensor]:
    """Return, for each source, the last layer's output at every token that is not padding: [T, D]."""
    count = sum(tokens.input_ids.numel() for tokens in sources.values())
    length = max((tokens.input_ids.shape[1] for tokens in sources.values()), default=1)
    runner.prepare(fidelity_demand(runner.weights.layout, runner.compute.dtype.itemsize, count, length))
    names = list(sources)
    states: dict[str, list[Tensor]] = {name: [] for name in names}
    with progress(description, runner.depth * sum(map(len, sources.values()))) as bar:
        for batches in runner.batch_groups(list(sources.values())):
            for group in runner.layer_groups:
                runner.advance(runner.layers(group), batches, bar.update)
            for batch in batches:
                states[names[batch.source]].append(batch.hidden[batch.mask].cpu())
    runner.log_peaks()
    return {name: torch.cat(pieces) for name, pieces in states.items()}


def divergence(runner: LayerRunner, original: Tensor, smaller: Tensor) -> dict[str, float]:
    """Return the mean KL(original ‖ smaller) in nats, and how often the likeliest token is the same, from final states.

    No plan touches the final norm or the head, so one runner's serve both models.
    """
    kl, agreed = 0.0, 0
    for pair in zip(original.split(HEAD_TOKENS), smaller.split(HEAD_TOKENS), strict=True):
        log_p, log_q = (runner.logits(states).float().log_softmax(-1) for states in pair)
        kl += float((log_p.exp() * (log_p - log_q)).sum())
        agreed += int((log_p.argmax(-1) == log_q.argmax(-1)).sum())
    return {"tokens": len(original), "kl": kl / len(original), "top1_agreement": agreed / len(original)}
