"""Compute the log-likelihoods of sequences with shared prefixes, such as a question's choices, each prefix once.

Sorted sequences are packed into rows as trees. A token's position is its depth, and it attends to its ancestors.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from winnow.engine.devices import is_out_of_memory
from winnow.evaluate.inference.decode.rows import has_plain_cache
from winnow.evaluate.inference.logits import checked_logits

Request = tuple[list[int], list[int]]  # the context, and the continuation to score

_ROW_TOKENS = 512  # attention over a row costs its square


@dataclass
class _Tree:
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)  # by request, the places of its tokens


def can_share(model: Any, requests: Sequence[Request], most_tokens: int) -> bool:
    """Return whether the requests can be packed as trees.

    The mask must be all that decides what a token sees, so no sequence may outgrow an attention window.
    """
    config = model.config
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "index_topk"))
    longest = max((len(context) + len(continuation) for context, continuation in requests), default=0)
    if not (has_plain_cache(model) and config._attn_implementation.endswith("sdpa")) or getattr(config, "alibi", False):
        return False
    return longest <= min([most_tokens, *filter(None, windows)])


def log_likelihoods(
    model: Any, requests: Sequence[Request], batch_tokens: int, advance: Callable[[int], object]
) -> list[tuple[float, bool]]:
    """Return each continuation's log-probability, and whether greedy decoding would give it."""
    trees = sorted(_trees(requests), key=lambda tree: -len(tree.tokens))
    results: dict[int, tuple[float, bool]] = {}
    while trees:
        rows = max(1, batch_tokens // len(trees[0].tokens))
        try:
            batch = _logits(model, trees[:rows])
        except Exception as error:
            if not is_out_of_memory(error) or rows == 1:
                raise
            batch_tokens //= 2
            continue
        for logits in batch:
            tree = trees.pop(0)
            totals, likeliest = checked_logits(logits).float().logsumexp(-1), logits.argmax(-1)
            for index, path in tree.paths.items():
                wanted = torch.tensor(requests[index][1], device=logits.device)
                places = torch.tensor(path[-len(wanted) :], device=logits.device)
                log_p = logits[places, wanted].float() - totals[places]
                results[index] = float(log_p.sum()), bool((likeliest[places] == wanted).all())
            advance(len(tree.paths))
    return [results[index] for index in range(len(requests))]


def _trees(requests: Sequence[Request]) -> Iterator[_Tree]:
    inputs = [(context + continuation)[:-1] for context, continuation in requests]
    tree, path = _Tree(), list[int]()
    for index in sorted(range(len(inputs)), key=inputs.__getitem__):
        ids, shared = inputs[index], 0
        while shared < min(len(path), len(ids)) and tree.tokens[path[shared]] == ids[shared]:
            shared += 1
        # A long context is worth a longer row.
        if len(tree.tokens) + len(ids) - shared > max(_ROW_TOKENS, 2 * shared) and tree.tokens:
            yield tree
            tree, shared = _Tree(), 0
        path = path[:shared] + list(range(len(tree.tokens), len(tree.tokens) + len(ids) - shared))
        tree.tokens += ids[shared:]
        tree.depths += range(shared, len(ids))
        tree.paths[index] = path
    if tree.tokens:
        yield tree


def _logits(model: Any, trees: list[_Tree]) -> torch.Tensor:
    width = len(trees[0].tokens)
    ids, positions = (torch.zeros(len(trees), width, dtype=torch.long) for _ in range(2))
    mask = torch.eye(width, dtype=torch.bool).repeat(len(trees), 1, 1, 1)
    for row, tree in enumerate(trees):
        ids[row, : len(tree.tokens)], positions[row, : len(tree.tokens)] = map(torch.tensor, (tree.tokens, tree.depths))
        for path in map(torch.tensor, tree.paths.values()):
            mask[row, 0, path[:, None], path] = path[:, None] >= path
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask}
    with torch.no_grad():
        return model(**{name: tensor.to(model.device) for name, tensor in inputs.items()}, use_cache=False).logits
