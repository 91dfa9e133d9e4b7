"""Define an answer that is being generated, and choose its next token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from winnow.engine.devices import float64_device
from winnow.evaluate.inference.logits import checked_logits


@dataclass(eq=False)
class Draft:
    """A Draft holds a prompt and the tokens generated for it so far."""

    prompt: list[int]
    random: Random = field(default_factory=Random)
    tokens: list[int] = field(default_factory=list)
    has_ended: bool = False  # by itself, and not at the cap

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.tokens


@dataclass(frozen=True)
class Sampler:
    """A Sampler chooses next tokens: greedily at temperature 0, and otherwise by sampling.

    Each draft has a separate random generator, so that its answer does not depend on its batch.
    """

    ends: Callable[[list[int]], bool]  # whether these new tokens are a whole answer
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0

    def is_done(self, draft: Draft) -> bool:
        return draft.has_ended or len(draft.tokens) >= self.max_new_tokens

    def begin(self, prompt: list[int], seed: int, tokens: list[int]) -> Draft:
        """Return a draft in the state that it had after drawing `tokens`."""
        draft = Draft(prompt, Random(seed), tokens, bool(tokens) and self.ends(tokens))
        for _ in tokens:
            draft.random.random()
        return draft

    def extend(self, drafts: Sequence[Draft], logits: Tensor) -> None:
        """Append one token to each unfinished draft, given the logits [drafts, vocabulary]."""
        checked_logits(logits)
        chosen = self._draw(drafts, logits) if self.temperature else logits.argmax(-1)
        for draft, token in zip(drafts, chosen.tolist(), strict=True):
            if not self.is_done(draft):
                draft.tokens.append(token)
                draft.has_ended = self.ends(draft.tokens)

    def _draw(self, drafts: Sequence[Draft], logits: Tensor) -> Tensor:
        scores = logits.float() / self.temperature
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        cumulative = scores.softmax(-1).to(float64_device(logits.device)).cumsum(-1, dtype=torch.float64)
        points = cumulative.new_tensor([[1 - draft.random.random()] for draft in drafts])
        return torch.searchsorted(cumulative, points * cumulative[:, -1:])[:, 0].clamp(max=logits.shape[-1] - 1)
