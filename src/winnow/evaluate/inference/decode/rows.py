"""Decode one batch into a preallocated cache. A finished row leaves the batch at once."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from winnow.engine.devices import mark_step
from winnow.evaluate.inference.decode.drafts import Draft, Sampler
from winnow.evaluate.inference.decode.kv_cache import KeyValueStore, cache_argument
from winnow.evaluate.inference.decode.replay import Replayer, device_capture


def has_plain_cache(model: Any) -> bool:
    """Return whether the model is text-only, and each layer caches only keys and values, by position."""
    kinds = set(getattr(model.config, "layer_types", None) or [])
    if model.config.sub_configs or not kinds <= {"full_attention", "sliding_attention"}:
        return False
    if "position_ids" not in inspect.signature(model.forward).parameters or not model._supports_attention_backend:
        return False
    return {type(layer) for layer in DynamicCache(config=model.config).layers} <= {
        DynamicLayer,
        DynamicSlidingWindowLayer,
    }


def extend_rows(
    model: Any, drafts: list[Draft], sampler: Sampler, steps: int, batch_tokens: int, tick: Callable[[], object]
) -> Iterator[Draft]:
    """Extend drafts, which come longest first. Yield each when it ends or has taken `steps` more tokens."""
    batch, active = _Rows(model, [draft.ids for draft in drafts], steps), list(drafts)
    for rows, logits in batch.prefill(batch_tokens):
        sampler.extend(active[rows], logits)
        tick()
    for _ in range(steps - 1):
        for row in reversed(range(len(active))):
            if sampler.is_done(active[row]):
                yield active[row]
                batch.retire(row)
                _replace_with_last(active, row)
        if not active:
            break
        sampler.extend(active, batch.step([draft.tokens[-1] for draft in active]))
        tick()
    yield from active


def _replace_with_last(items: list[Any], place: int) -> None:
    items[place] = items[-1]
    items.pop()


class _Rows:
    """_Rows holds a batch's prompts, longest first, padded on the left so that they share a write position."""

    def __init__(self, model: Any, prompts: list[list[int]], new_tokens: int) -> None:
        self._model, self._prompts = model, prompts
        self._end = len(prompts[0])
        self._starts = [self._end - len(prompt) for prompt in prompts]
        capture, columns = device_capture(model), self._end + new_tokens
        # What is masked must be zero, since a masked NaN still spreads. On a CPU, untouched pages take no memory.
        self._store = KeyValueStore(
            model.config.num_hidden_layers, len(prompts), columns, columns if capture else self._end
        )
        self._replayer = Replayer(model, self._store, capture) if capture else None
        self._cache_name = cache_argument(model)

    def prefill(self, batch_tokens: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield groups of rows with their first logits. Neighbours have similar lengths, which saves padding."""
        shared, rows = self._prefill_shared_prefix(), slice(0, 0)
        while rows.stop < len(self._prompts):
            width = len(self._prompts[rows.stop]) - shared
            rows = slice(rows.stop, rows.stop + max(1, batch_tokens // width))
            ids = [([0] * width + prompt)[-width:] for prompt in self._prompts[rows]]
            yield rows, self._logits(torch.tensor(ids), rows)

    def _prefill_shared_prefix(self) -> int:
        """Prefill the prefix that all prompts share, such as a system prompt, once, and return its length."""
        columns = zip(*(prompt[:-1] for prompt in self._prompts), strict=False)
        start = [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, columns)]
        if not start or len(self._prompts) == 1:
            return 0
        self._logits(torch.tensor([start]), slice(1), end=len(start))
        self._store.copy_first_row(len(start), self._starts)
        return len(start)

    def step(self, tokens: list[int]) -> Tensor:
        self._end += 1
        plain = partial(self._logits, torch.tensor(tokens)[:, None], slice(len(tokens)))
        return self._replayer.step(tokens, self._starts, self._end, plain) if self._replayer else plain()

    def retire(self, row: int) -> None:
        """Remove a row, by moving the last row into its place."""
        if row != len(self._starts) - 1:
            self._store.move_row(len(self._starts) - 1, row, self._end)
        _replace_with_last(self._starts, row)

    def _logits(self, ids: Tensor, rows: slice, end: int | None = None) -> Tensor:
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
        mark_step(device)
        return logits[:, -1]
