"""Greedy decoding of many prompts at once.

A decode step of a Mixture-of-Experts model reads nearly every expert whatever the batch, so batches are as large
as memory allows, and a finished row leaves at once.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from winnow.evaluate.kv_cache import KeyValueStore


def has_plain_cache(model: Any) -> bool:
    """Whether the model is text alone, and each layer remembers only keys and values, by position."""
    kinds = set(getattr(model.config, "layer_types", None) or [])
    if model.config.sub_configs or not kinds <= {"full_attention", "sliding_attention"}:
        return False
    return {type(layer) for layer in DynamicCache(config=model.config).layers} <= {
        DynamicLayer,
        DynamicSlidingWindowLayer,
    }


def rows_that_fit(model: Any, columns: int, memory_bytes: float) -> int:
    """About how many rows of a key-value cache `columns` long fit in that much memory."""
    config = model.config.get_text_config().to_dict()
    heads = config["num_attention_heads"]
    head_width = config.get("qk_head_dim") or config.get("head_dim") or config["hidden_size"] // heads
    layers = model.config.get_text_config().num_hidden_layers
    column_bytes = 2 * layers * (config.get("num_key_value_heads") or heads) * head_width * model.dtype.itemsize
    return max(1, int(memory_bytes // (columns * column_bytes)))


def decode_greedily(
    model: Any,
    prompts: Sequence[list[int]],
    is_finished: Callable[[list[int]], bool],
    *,
    max_new_tokens: int,
    max_rows: int,
    batch_tokens: int,
    advance: Callable[[float], object],
) -> Iterator[tuple[int, list[int]]]:
    """Yield each prompt's index and new tokens as it finishes. `advance` gets shares of a prompt's work."""
    longest_first = sorted(range(len(prompts)), key=lambda index: (-len(prompts[index]), prompts[index]))
    batches = -(-len(prompts) // max_rows)
    size = -(-len(prompts) // batches)
    for start in range(0, len(prompts), size):
        indices = longest_first[start : start + size]
        batch = _Rows(model, [prompts[index] for index in indices], max_new_tokens)
        answers: list[list[int]] = [[] for _ in indices]
        chosen = batch.prefill(batch_tokens, lambda rows: advance(rows / 4))
        while True:
            for answer, token in zip(answers, chosen, strict=True):
                answer.append(token)
            for row in reversed(range(len(answers))):
                if len(answers[row]) == max_new_tokens or is_finished(answers[row]):
                    advance(3 / 4 * (1 - (len(answers[row]) - 1) / max_new_tokens))
                    yield indices[row], answers[row]
                    batch.retire(row)
                    _replace_with_last(indices, row)
                    _replace_with_last(answers, row)
            if not answers:
                break
            chosen = batch.step([answer[-1] for answer in answers])
            advance(3 / 4 * len(answers) / max_new_tokens)


def _replace_with_last(items: list[Any], place: int) -> None:
    items[place] = items[-1]
    items.pop()


class _Rows:
    """Prompts, longest first, padded on the left so that they share a write position."""

    def __init__(self, model: Any, prompts: list[list[int]], new_tokens: int) -> None:
        self._model, self._prompts = model, prompts
        self._end = len(prompts[0])
        self._starts = [self._end - len(prompt) for prompt in prompts]
        self._store = KeyValueStore(model.config.num_hidden_layers, len(prompts), self._end, new_tokens)
        # transformers renamed this argument within the versions that we support.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def prefill(self, batch_tokens: int, advance: Callable[[int], object]) -> list[int]:
        """Each row's first token. Neighbours have similar lengths, so little padding is computed."""
        shared = self._prefill_shared_start()
        chosen: list[int] = []
        while len(chosen) < len(self._prompts):
            width = len(self._prompts[len(chosen)]) - shared
            rows = slice(len(chosen), len(chosen) + max(1, batch_tokens // width))
            ids = [([0] * width + prompt)[-width:] for prompt in self._prompts[rows]]
            chosen += self._next_tokens(torch.tensor(ids), rows)
            advance(len(ids))
        return chosen

    def _prefill_shared_start(self) -> int:
        """Compute once what all prompts begin with, such as a system prompt. Returns its length."""
        columns = zip(*(prompt[:-1] for prompt in self._prompts), strict=False)
        start = [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, columns)]
        if not start or len(self._prompts) == 1:
            return 0
        self._next_tokens(torch.tensor([start]), slice(1), end=len(start))
        self._store.copy_first_row(len(start), self._starts)
        return len(start)

    def step(self, tokens: list[int]) -> list[int]:
        self._end += 1
        return self._next_tokens(torch.tensor(tokens)[:, None], slice(len(tokens)))

    def retire(self, row: int) -> None:
        """The last row takes this one's place."""
        if row != len(self._starts) - 1:
            self._store.move_row(len(self._starts) - 1, row, self._end)
        _replace_with_last(self._starts, row)

    def _next_tokens(self, ids: Tensor, rows: slice, end: int | None = None) -> list[int]:
        """Run `ids`, which fill the columns just before `end`: by default, the last so far."""
        device, new = self._model.device, ids.shape[1]
        start, end = min(self._starts[rows]), end or self._end
        positions = (torch.arange(start, end) - torch.tensor(self._starts[rows])[:, None]).to(device)
        with torch.no_grad():
            logits = self._model(
                input_ids=ids.to(device),
                attention_mask=positions >= 0,
                position_ids=positions[:, -new:].clamp(min=0),
                use_cache=True,
                logits_to_keep=1,
                **{self._cache_name: self._store.window(rows, start, end - new)},
            ).logits
        return logits[:, -1].argmax(-1).tolist()
