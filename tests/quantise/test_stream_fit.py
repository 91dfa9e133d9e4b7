"""Before they are rounded, a layer's down projections take earlier errors out of the stream."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from winnow.engine.experts import inner_activation
from winnow.engine.sweep import sweep
from winnow.quantise.hessians import gather_inputs
from winnow.quantise.memory import gptq_budget
from winnow.quantise.stream_fit import entering_errors, fitted_changes

import tiny

FITTING, CHECKING = tiny.tokens([40, 33] * 12), tiny.tokens([40, 33] * 3, seed=1)
WEIGHTS = [tokens.attention_mask.float() for tokens in (FITTING, CHECKING)]


def second_step(runner, push):
    """Return the step of layer 1 with the stream pushed off the original's, and the sweep that holds it."""
    steps = sweep(runner, [FITTING, CHECKING], partial(gptq_budget, bits=4), "test", original=runner)
    step = next(step for step in steps if step.index == 1)
    for batch in step.batches:
        batch.outputs[0].get().add_(push(batch))
    return step, steps


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4_text"])
def test_each_expert_gets_the_ridge_regression_of_the_errors_on_its_own_tokens(model_type):
    runner = tiny.runner(tiny.shared(model_type), batch_tokens=256)
    step, _steps = second_step(runner, lambda batch: batch.hidden.roll(1, 2) / 10)
    errors, (_, routed) = entering_errors(step), gather_inputs(step, [], WEIGHTS)
    assert errors.get()[: FITTING.count].all() and not errors.get()[FITTING.count :].any()
    hessian = routed.hessians(range(8), 16, module := runner.experts_of(step.layer), errors)
    by_expert = (part.split(routed.counts.tolist()) for part in (routed.rows, routed.gates, routed.weights))
    for expert, (rows, gates, weights) in enumerate(zip(*by_expert, strict=True)):
        before, after = (gates[:, None], 1) if model_type == "llama4_text" else (1, gates[:, None])
        features = (inner_activation(module, expert, routed.inputs.rows(rows) * before) * after).double()
        counted = features.T * weights / gates**2
        energies, effective_rows = (counted @ features).diag(), weights.sum() ** 2 / weights.square().sum()
        ridge = (energies + energies.mean()) / 2 * 3 * 16 / effective_rows
        expected = torch.linalg.solve(counted @ features + ridge.diag(), counted @ errors.rows(rows).double())
        assert_close(hessian.regression(hessian.estimate())[expert], expected.float(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("model_type", ["granitemoe", tiny.slow("gpt_oss"), tiny.slow("gemma4_text")])
@pytest.mark.parametrize("checking_sign", [1, -1])
def test_a_change_is_made_only_if_it_helps_on_the_checking_sequences(model_type, checking_sign):
    runner = tiny.runner(tiny.shared(model_type), batch_tokens=256)

    def push(batch):
        return batch.hidden.std() / 10 * (checking_sign if batch.source else 1) * torch.arange(32).cos()

    def error_left():
        (trial := step.trial()).advance(source=1)
        pairs = ((ours, theirs) for ours, theirs in zip(trial.batches, step.original.batches, strict=True))
        return sum(a.without_padding(a.hidden - b.hidden).square().sum() for a, b in pairs if a.source)

    step, _steps = second_step(runner, push)
    errors, (_, routed), module = entering_errors(step), gather_inputs(step, [], WEIGHTS), runner.experts_of(step.layer)
    step.original.advance()
    before, down = error_left(), module.down_proj.clone()
    change = torch.cat([part for _, part in fitted_changes(step, routed, errors, WEIGHTS, [range(5), range(5, 8)])])
    assert torch.equal(module.down_proj, down)
    module.down_proj.add_(change.mT if module.is_transposed else change)
    assert error_left() < 0.97 * before if checking_sign == 1 else not change.any()


def test_one_huge_error_in_each_sequence_changes_the_experts_no_more_than_the_usual_ones():
    """An attention sink's error is like that. To mend it, an expert of Granite would move by five times its size."""

    def change(first_tokens_factor):
        def push(batch):
            usual = (batch.hidden.std() / 10 * torch.arange(32).cos()).expand_as(batch.hidden).clone()
            usual[:, 0] *= first_tokens_factor
            return usual

        step, _steps = second_step(tiny.runner(tiny.shared("granitemoe"), batch_tokens=256), push)
        errors, (_, routed) = entering_errors(step), gather_inputs(step, [], WEIGHTS)
        step.original.advance()
        ((_, found),) = fitted_changes(step, routed, errors, WEIGHTS, [range(8)])
        return found

    usual, with_sinks = change(1), change(1000)
    assert (with_sinks - usual).norm() < 0.5 * usual.norm()
