"""How far a smaller model's next-token distribution is from the original's."""

from collections.abc import Mapping

import torch
from torch import Tensor

from winnow.data.tokens import Tokens
from winnow.progress import progress
from winnow.runtime.runner import LayerRunner

_HEAD_TOKENS = 256  # logits are a vocabulary wide, so they are made a few tokens at a time


def final_states(runner: LayerRunner, sources: Mapping[str, Tokens], description: str) -> dict[str, Tensor]:
    """Per source, the last layer's output at every token that is not padding: [T, D]."""
    names = list(sources)
    states: dict[str, list[Tensor]] = {name: [] for name in names}
    with progress(description, runner.depth * sum(map(len, sources.values()))) as bar:
        for batches in runner.batch_groups(list(sources.values())):
            for stretch in runner.layer_groups:
                runner.advance(runner.layers(stretch), batches, bar.update)
            for batch in batches:
                states[names[batch.source]].append(batch.hidden[batch.mask].cpu())
    return {name: torch.cat(own) for name, own in states.items()}


def divergence(runner: LayerRunner, original: Tensor, smaller: Tensor) -> dict[str, float]:
    """Mean KL(original ‖ smaller) in nats, and how often the likeliest token is the same, from final states.

    No plan touches the final norm or the head, so one runner's serve both models.
    """
    kl, agreed = 0.0, 0
    for pair in zip(original.split(_HEAD_TOKENS), smaller.split(_HEAD_TOKENS), strict=True):
        log_p, log_q = (runner.logits(states).float().log_softmax(-1) for states in pair)
        kl += float((log_p.exp() * (log_p - log_q)).sum())
        agreed += int((log_p.argmax(-1) == log_q.argmax(-1)).sum())
    return {"tokens": len(original), "kl": kl / len(original), "top1_agreement": agreed / len(original)}
