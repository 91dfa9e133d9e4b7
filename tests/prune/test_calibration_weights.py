"""Answers count more than prompts, sources are balanced, and a refit's budget reaches every source."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from winnow.data.kinds import Kind
from winnow.data.tokens import Tokens
from winnow.prune.methods.calibration import (
    PROMPT_WEIGHT,
    Weighted,
    answer_weighted,
    balanced,
    split_sequences,
    weights_in_probe,
)
from winnow.prune.observe.observer import observe

import tiny

SYSTEM = list(range(100, 120))


def numbered(sequences, first, length=10):
    """Return a source in which each sequence holds nothing but its number."""
    return Weighted.evenly(Tokens.padded([[first + n] * length for n in range(sequences)], 10, 0))


def test_each_tokens_weight_equals_a_plain_count():
    random = np.random.RandomState(0)
    sequences, kinds = [], []
    for rows in (1, 2, 2, 1, 2):
        sequences.append([])
        for _ in range(rows):  # every answer is the same, and must still count in full
            sequences[-1] += SYSTEM + random.randint(50, size=9).tolist() + [7] * 12
            kinds += [Kind.PROMPT] * 29 + [Kind.REASONING] * 4 + [Kind.TOOL_CALL] * 4 + [Kind.ANSWER_TEXT] * 4
    tokens, weights = answer_weighted(Tokens.padded(sequences, 90, 0), np.array(kinds, dtype=np.int8))

    endings = [tuple(ids[max(0, place - 7) : place + 1]) for ids in sequences for place in range(len(ids))]
    copies = Counter(ending for ending, kind in zip(endings, kinds, strict=True) if kind == Kind.PROMPT)
    expected = [
        PROMPT_WEIGHT / copies[ending] if kind == Kind.PROMPT and len(ending) > 1 else 1.0
        for ending, kind in zip(endings, kinds, strict=True)
    ]
    assert_close(weights[tokens.attention_mask.bool()], torch.tensor(expected))
    assert not weights[~tokens.attention_mask.bool()].any()
    assert weights[tokens.input_ids == SYSTEM[-1]].sum() == pytest.approx(PROMPT_WEIGHT)  # eight copies count once


def test_plain_text_counts_evenly():
    tokens = tiny.tokens([9, 3])
    assert torch.equal(answer_weighted(tokens, np.full(12, Kind.ANSWER_TEXT)).weights, tokens.attention_mask.float())


def test_a_source_counts_as_the_root_of_its_size_times_its_factor():
    mostly_prompt = Weighted.evenly(numbered(4, 0).tokens, 0.01)
    sources = balanced([(numbered(400, 0), 1), (mostly_prompt, 1), (numbered(4, 0), 3)])
    assert [float(source.weights.sum()) for source in sources] == pytest.approx([4000, 400, 1200], rel=1e-4)


def test_a_small_budget_reaches_every_source_in_both_parts_and_keeps_their_shares():
    sources = balanced([(numbered(900, 0), 1), (numbered(9, 1000), 1), (numbered(100, 2000), 1)])
    parts = split_sequences(sources, 430, seed=0)
    numbers = torch.cat([part.tokens.input_ids[:, 0] for part in parts])
    assert len(numbers.unique()) == 43 and (numbers // 1000).bincount().tolist() == [30, 3, 10]
    for tokens, weights in parts:
        assert weights.mean() == pytest.approx(1)
        totals = (tokens.input_ids[:, 0] // 1000).bincount(weights.sum(1))
        assert (totals / totals.sum()).tolist() == pytest.approx([30 / 43, 3 / 43, 10 / 43], rel=1e-4)


@pytest.mark.parametrize(
    ("counts", "budget", "expected"), [([1, 1], 99, [1, 1]), ([1, 3], 99, [3, 1]), ([5, 5, 5], 20, [1, 1])]
)
def test_two_sequences_are_enough_to_fit_and_to_check(counts, budget, expected):
    sources = [numbered(count, 100 * place) for place, count in enumerate(counts)]
    assert [len(part.tokens) for part in split_sequences(sources, budget, seed=0)] == expected


@pytest.mark.parametrize("shards", [1, 2])
def test_weights_meet_the_probes_tokens_whatever_the_batches(shards):
    runner, tokens = tiny.runner(tiny.shared("qwen3_moe"), batch_tokens=100), tiny.tokens([50, 20, 35, 50, 8])
    by_position = (1 + torch.arange(tokens.input_ids.numel()).view_as(tokens.input_ids)) * tokens.attention_mask
    whole = next(observe(runner, [tokens], tokens.count, 3)).probe
    probes = [next(observe(runner, [tokens], 64, 3, shard=(index, shards))).probe for index in range(shards)]
    inputs, stands_for = (torch.cat([getattr(probe, name) for probe in probes]) for name in ("inputs", "weight"))
    places = torch.cdist(inputs, whole.inputs).argmin(1)
    expected = stands_for * by_position[tokens.attention_mask.bool()][places]
    assert_close(weights_in_probe([Weighted(tokens, by_position.float())], 64, 3).weights, expected)
