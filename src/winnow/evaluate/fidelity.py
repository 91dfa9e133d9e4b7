"""Measure how far another model's next-token distribution is from the original's."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from winnow.data.tokens import Tokens
from winnow.engine.runner import LayerRunner
from winnow.engine.sweep import Step, sweep
from winnow.errors import WinnowError
from winnow.evaluate.inference.logits import checked_logits
from winnow.evaluate.memory import HEAD_TOKENS, fidelity_budget

Head = Callable[[Tensor], Tensor]  # final states [T, D] -> logits [T, vocabulary]


def final_states(runner: LayerRunner, sources: Mapping[str, Tokens], description: str) -> dict[str, Tensor]:
    """Return, for each source, the last layer's output at every token that is not padding: [T, D]."""
    names = list(sources)
    states: dict[str, list[Tensor]] = {name: [] for name in names}
    for step in sweep(runner, list(sources.values()), fidelity_budget, description):
        step.advance()
        for batch in step.batches if step.is_last else ():
            states[names[batch.source]].append(batch.without_padding(batch.hidden).cpu())
    return {name: torch.cat(pieces) for name, pieces in states.items()}


def divergence(original: Tensor, other: Tensor) -> dict[str, Tensor]:
    """Return, for each position of two models' logits, KL(original ‖ other) in nats and each one's likeliest token."""
    for logits, model in ((original, "The original"), (other, "The model that is compared with the original")):
        # Two such models would agree on every token. One position may be flat: a padding token's embedding is zero.
        if len(checked_logits(logits, model)) > 1 and torch.equal(logits.amax(-1), logits.amin(-1)):
            raise WinnowError(f"{model} gives all tokens the same logit. Its head or its last norm is damaged.")
    width = min(original.shape[1], other.shape[1])  # models pad one vocabulary to different sizes
    log_p, log_q = (logits[:, :width].to(original.device).float().log_softmax(-1) for logits in (original, other))
    terms = (log_p.exp() * (log_p - log_q)).masked_fill_(log_p == -torch.inf, 0)
    return {"kl": terms.sum(-1), "original_top": log_p.argmax(-1), "top": log_q.argmax(-1)}


def divergence_by_token(
    original_head: Head, states: Tensor, logits: Iterable[Tensor], tokens: Tokens
) -> dict[str, Tensor]:
    """Compare the original, by its final states, with another model, by its logits in pieces of any length."""
    parts, start = [], 0
    for piece in (piece for given in logits for piece in given.split(HEAD_TOKENS)):
        parts.append(divergence(original_head(states[start : start + len(piece)]), piece))
        start += len(piece)
    found = {name: torch.cat([part[name] for part in parts]).cpu() for name in parts[0]}
    following = tokens.input_ids.roll(-1, 1)[tokens.attention_mask.bool()]
    return {
        "kl": found["kl"],
        "agrees": found["top"] == found["original_top"],
        "is_right": found["top"] == following,  # only tool calls read these two, and none ends a sequence
        "original_is_right": found["original_top"] == following,
    }


def head_of(runner: LayerRunner) -> Head:
    """Return the head of a model that has not run yet. One token shows the runner what its layers hand on."""
    Step(runner, range(1), list(runner.batches(Tokens.padded([[0]], 1, 0)))).advance()
    return runner.logits


def head_logits(head: Head, states: Tensor) -> Iterator[Tensor]:
    return map(head, states.split(HEAD_TOKENS))


def whole_model_logits(model: Any, tokens: Tokens) -> Iterator[Tensor]:
    """Yield each sequence's logits, from a model that transformers has loaded."""
    for sequence in tokens.split(1):
        with torch.no_grad():
            logits = model(input_ids=sequence.input_ids.to(model.device), use_cache=False).logits[0]
        yield logits
