"""Which drafts are decoded together, and for how long.

A decode step of a Mixture-of-Experts model reads nearly every expert whatever the batch, so batches are as large as
memory allows. Most answers end long before the cap, so a batch gets room for only part of it, and the few that need
more go on together in a later round.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from winnow.evaluate.decode.drafts import Draft, Sampler
from winnow.evaluate.decode.plain import extend_plainly
from winnow.evaluate.decode.rows import extend_rows, has_plain_cache

log = logging.getLogger(__name__)

_FEWEST_STEPS = 256  # in a round, since the next one computes its prompts again


def cache_bytes_per_token(model: Any) -> int:
    text_config = model.config.get_text_config()
    config, heads = text_config.to_dict(), text_config.num_attention_heads
    head_width = config.get("qk_head_dim") or config.get("head_dim") or text_config.hidden_size // heads
    cached_heads = config.get("num_key_value_heads") or heads
    return 2 * text_config.num_hidden_layers * cached_heads * head_width * model.dtype.itemsize


def complete(
    model: Any,
    drafts: Sequence[Draft],
    sampler: Sampler,
    *,
    max_new_tokens: int,
    cache_tokens: int,
    batch_tokens: int,
    tick: Callable[[], object] = lambda: None,
) -> Iterator[Draft]:
    """Yield each draft when it ends or reaches the cap. `tick` is called after every forward pass."""
    extend = extend_rows
    if not has_plain_cache(model):
        log.info("This architecture keeps more than keys and values, so transformers' own `generate` is used")
        extend = extend_plainly
    waiting, done = list(drafts), 0
    while waiting:
        waiting.sort(key=lambda draft: (-len(draft.prompt), draft.prompt))
        width = len(waiting[0].ids)
        steps = max(cache_tokens // len(waiting) - width, done, _FEWEST_STEPS)
        steps = max_new_tokens - done if max_new_tokens - done <= 1.5 * steps else steps
        done += steps
        waiting, rest = [], waiting
        while rest:
            batches = -(-len(rest) // max(1, cache_tokens // (len(rest[0].ids) + steps)))
            size = -(-len(rest) // batches)
            batch, rest = rest[:size], rest[size:]
            for draft in extend(model, batch, sampler, steps, batch_tokens, tick):
                if draft.is_finished or done == max_new_tokens:
                    yield draft
                else:
                    waiting.append(draft)
