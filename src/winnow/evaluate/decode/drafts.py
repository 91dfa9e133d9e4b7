"""An answer in the making, and how its next token is chosen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

import torch
from torch import Tensor
from transformers import TopPLogitsWarper


@dataclass(eq=False)
class Draft:
    prompt: list[int]
    random: Random = field(default_factory=Random)
    tokens: list[int] = field(default_factory=list)
    is_finished: bool = False

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.tokens


@dataclass(frozen=True)
class Sampler:
    """Greedy at temperature 0. Otherwise each draft draws its own numbers, so that its batch decides nothing."""

    ends: Callable[[list[int]], bool]  # whether these new tokens are a whole answer
    temperature: float = 0.0
    top_p: float = 1.0

    def extend(self, drafts: Sequence[Draft], logits: Tensor) -> None:
        """By one token each, from logits [drafts, vocabulary]."""
        chosen = self._draw(drafts, logits) if self.temperature else logits.argmax(-1)
        for draft, token in zip(drafts, chosen.tolist(), strict=True):
            if not draft.is_finished:
                draft.tokens.append(token)
                draft.is_finished = self.ends(draft.tokens)

    def _draw(self, drafts: Sequence[Draft], logits: Tensor) -> Tensor:
        scores = logits.float() / self.temperature
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        cumulative = scores.softmax(-1).cumsum(-1, dtype=torch.float64)
        points = cumulative.new_tensor([[1 - draft.random.random()] for draft in drafts])
        return torch.searchsorted(cumulative, points * cumulative[:, -1:])[:, 0].clamp(max=logits.shape[-1] - 1)
