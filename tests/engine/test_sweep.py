"""A sweep carries each model's streams through every layer once, whatever a stage does at a step."""

from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

from winnow.engine import sweep as sweeping
from winnow.engine.budget import Demand, Footprint, make_budget
from winnow.engine.sweep import sweep
from winnow.store.saves import Saves

import tiny

SOURCES = [tiny.tokens([16, 9, 16]), tiny.tokens([12], seed=1)]


def budget(layout, machine, *, tokens, seq_len):
    return make_budget(layout, machine, Demand(tokens, seq_len, Footprint(), streams=2))


def stock_streams(model, depth):
    """Return what layer `depth` of a stock model reads, at the tokens that are not padding."""
    states = (model(**vars(tokens), output_hidden_states=True).hidden_states[depth] for tokens in SOURCES)
    return torch.cat([state[tokens.attention_mask.bool()] for state, tokens in zip(states, SOURCES, strict=True)])


def streams(step):
    return torch.cat([batch.without_padding(batch.hidden) for batch in step.batches])


@pytest.mark.parametrize("is_one_runner", [True, False])
def test_a_changed_layer_moves_only_its_own_models_streams_also_after_a_kill(checkpoint, is_one_runner, tmp_path):
    folder = checkpoint("mixtral")

    def steps():
        runner = tiny.runner(folder, batch_tokens=32)
        original = runner if is_one_runner else tiny.runner(folder)
        return sweep(runner, SOURCES, budget, "test", Saves(tmp_path, 0), original=original)

    killed = steps()
    next(killed).layer.self_attn.o_proj.weight.mul_(3)
    assert next(killed).index == 1
    killed.close()

    resumed = steps()
    step = next(resumed)
    step.advance(is_rehearsal=True)
    step.trial().advance()
    step.advance(source=1)
    assert (step.index, [batch.depth for batch in step.batches]) == (1, [1, 1, 2])
    step, model = next(resumed), tiny.load(folder)
    assert_close(streams(step.original), stock_streams(model, 2), rtol=1e-4, atol=1e-4)
    model.model.layers[0].self_attn.o_proj.weight.mul_(3)
    assert_close(streams(step), stock_streams(model, 2), rtol=1e-4, atol=1e-4)


def test_progress_counts_each_sequence_once_a_layer(checkpoint, monkeypatch):
    class Bar:
        n = 0

        def update(self, count):
            assert count >= 0
            self.n += count

    bar, totals, counts = Bar(), [], []
    monkeypatch.setattr(sweeping, "progress", lambda _, total: totals.append(total) or nullcontext(bar))
    runner = tiny.runner(checkpoint("mixtral"), batch_tokens=32)
    for step in sweep(runner, SOURCES, budget, "test", original=runner):
        step.trial().advance()
        counts.append(bar.n)
    assert [*counts, bar.n] == [0, 4, 8, 12] and totals == [12]
