"""Choose which drafts are decoded together, and for how long.

A decode step of a Mixture-of-Experts model reads nearly every expert whatever the batch, so batches are as large as
memory allows. Most answers end long before the cap, so a batch gets room for only part of it, and the few that need
more go on together in a later round.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from winnow.engine.devices import is_out_of_memory
from winnow.evaluate.inference.decode.drafts import Draft, Sampler
from winnow.evaluate.inference.decode.kv_cache import KeyValueStore, cache_argument
from winnow.evaluate.inference.decode.rows import extend_rows, has_plain_cache
from winnow.model.architecture.layout import Shape

log = logging.getLogger(__name__)

_FEWEST_STEPS = 256  # in a round, since the next one computes its prompts again


def cache_bytes_per_token(model: Any) -> int:
    """Return the bytes of key-value cache that one token takes.

    They are measured where possible, since a model may cache a compressed form, or have layers of several shapes.
    """
    if has_plain_cache(model):
        store = KeyValueStore(model.config.num_hidden_layers, 1, 1, 0)
        token, cache = torch.zeros(1, 1, dtype=torch.long, device=model.device), store.window(slice(1), 0, 0)
        with torch.no_grad():
            model.base_model(input_ids=token, use_cache=True, **{cache_argument(model): cache})
        return store.size_bytes
    shape, depth = Shape.of(model), model.config.get_text_config().num_hidden_layers
    return 2 * depth * shape.kv_heads * shape.head_width * model.dtype.itemsize


def complete(
    model: Any,
    drafts: Sequence[Draft],
    sampler: Sampler,
    *,
    cache_tokens: int,
    batch_tokens: int,
    tick: Callable[[], object] = lambda: None,
) -> Iterator[Draft]:
    """Yield each draft when it is done. `tick` is called after every forward pass."""
    extend = extend_rows
    if not has_plain_cache(model):
        log.info("This architecture keeps more than keys and values, so transformers' `generate` is used")
        extend = extend_plainly
    yield from (draft for draft in drafts if sampler.is_done(draft))
    waiting = dict.fromkeys(draft for draft in drafts if not sampler.is_done(draft))
    while waiting:
        for batch, steps in _round(list(waiting), sampler.max_new_tokens, cache_tokens):
            try:
                for draft in extend(model, batch, sampler, steps, batch_tokens, tick):
                    if sampler.is_done(draft):
                        del waiting[draft]
                        yield draft
            except Exception as error:
                if not is_out_of_memory(error) or len(batch) == 1:
                    raise
                cache_tokens, batch_tokens = len(batch) * (len(batch[0].ids) + steps) // 2, max(1, batch_tokens // 2)
                log.warning("Out of memory: going on with half the rows, and %d tokens a batch", batch_tokens)
                break
        for draft in [draft for draft in waiting if sampler.is_done(draft)]:  # in the batch that failed
            del waiting[draft]
            yield draft


def _round(drafts: list[Draft], max_new_tokens: int, cache_tokens: int) -> Iterator[tuple[list[Draft], int]]:
    """Yield batches of even sizes, longest drafts first, each with the steps that it has room for."""
    drafts.sort(key=lambda draft: (-len(draft.ids), draft.ids))
    done = min(len(draft.tokens) for draft in drafts)
    steps = max(cache_tokens // len(drafts) - len(drafts[0].ids), done, _FEWEST_STEPS)
    steps = max_new_tokens - done if max_new_tokens - done <= 1.5 * steps else steps
    while drafts:
        batches = -(-len(drafts) // max(1, cache_tokens // (len(drafts[0].ids) + steps)))
        size = -(-len(drafts) // batches)
        yield drafts[:size], steps
        drafts = drafts[size:]


def extend_plainly(
    model: Any, drafts: list[Draft], sampler: Sampler, steps: int, batch_tokens: int, tick: Callable[[], object]
) -> Iterator[Draft]:
    """Extend and yield drafts as `extend_rows` does, except that finished rows stay in the batch to the end.

    It uses transformers' `generate`, for the architectures that `rows` can't take.
    """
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
