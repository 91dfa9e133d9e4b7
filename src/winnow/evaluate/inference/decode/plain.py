"""Decode one batch with transformers' `generate`, for the architectures that `rows` can't take."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from winnow.evaluate.inference.decode.drafts import Draft, Sampler


def extend_plainly(
    model: Any, drafts: list[Draft], sampler: Sampler, steps: int, batch_tokens: int, tick: Callable[[], object]
) -> Iterator[Draft]:
    """Extend and yield drafts as `extend_rows` does, except that finished rows stay in the batch to the end."""
    size = max(1, 4 * batch_tokens // len(drafts[0].ids))
    for start in range(0, len(drafts), size):
        _generate(model, drafts[start : start + size], sampler, steps, tick)
        yield from drafts[start : start + size]


def _generate(model: Any, drafts: list[Draft], sampler: Sampler, steps: int, tick: Callable[[], object]) -> None:
    padding = [len(drafts[0].ids) - len(draft.ids) for draft in drafts]
    ids = torch.tensor([[0] * pad + draft.ids for pad, draft in zip(padding, drafts, strict=True)])
    mask = torch.arange(ids.shape[1]) >= torch.tensor(padding)[:, None]

    def choose(so_far: Tensor, scores: Tensor) -> Tensor:
        if so_far.shape[1] < ids.shape[1] + steps:  # on an accelerator, `generate` may run a step ahead
            sampler.extend(drafts, scores)
        tick()
        chosen = torch.tensor([draft.tokens[-1:] for draft in drafts], device=scores.device)
        return torch.zeros_like(scores).scatter(1, chosen, 1)

    def finished(so_far: Tensor, *_: object, **__: object) -> Tensor:
        return torch.tensor(list(map(sampler.is_done, drafts)), device=so_far.device)

    # The checkpoint's settings would fill every gap in ours, penalties included.
    original, model.generation_config = model.generation_config, GenerationConfig(max_new_tokens=steps)
    try:
        inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}
        model.generate(**inputs, logits_processor=[choose], stopping_criteria=[finished])
    finally:
        model.generation_config = original
