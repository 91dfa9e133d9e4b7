"""Greedy decoding through transformers' own `generate`, for the architectures that `decode` can't take."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig


def decode_plainly(
    model: Any,
    prompts: Sequence[list[int]],
    is_finished: Callable[[list[int]], bool],
    *,
    max_new_tokens: int,
    max_rows: int,
    batch_tokens: int,
    advance: Callable[[float], object],
) -> Iterator[tuple[int, list[int]]]:
    """As `decode_greedily`. A batch's prompts are computed at once, and its finished rows stay to its end."""
    waiting = sorted(range(len(prompts)), key=lambda index: (-len(prompts[index]), prompts[index]))
    while waiting:
        size = max(1, min(max_rows, 4 * batch_tokens // len(prompts[waiting[0]])))
        indices, waiting = waiting[:size], waiting[size:]
        answers = _generate(model, [prompts[index] for index in indices], is_finished, max_new_tokens)
        yield from zip(indices, answers, strict=True)
        advance(len(indices))


def _generate(
    model: Any, prompts: list[list[int]], is_finished: Callable[[list[int]], bool], max_new_tokens: int
) -> list[list[int]]:
    width = len(prompts[0])
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    answers: list[list[int]] = [[] for _ in prompts]
    finished = [False] * len(prompts)

    def record(so_far: Tensor, *_: object, **__: object) -> Tensor:
        for row, token in enumerate(so_far[:, -1].tolist()):
            if not finished[row]:
                answers[row].append(token)
                finished[row] = is_finished(answers[row])
        return torch.tensor(finished, device=so_far.device)

    # The checkpoint's own settings would fill every gap in ours, penalties included.
    own, model.generation_config = model.generation_config, GenerationConfig(max_new_tokens=max_new_tokens)
    try:
        model.generate(input_ids=ids, attention_mask=mask, stopping_criteria=[record])
    finally:
        model.generation_config = own
    return answers
