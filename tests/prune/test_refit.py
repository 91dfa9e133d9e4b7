"""A refit solves its ridge regression, lowers the error, and takes the memory that was estimated."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from winnow.engine.offload import OffloadStore
from winnow.evaluate.fidelity import divergence, final_states
from winnow.prune.checkpoint.refit_files import write_refit_layer
from winnow.prune.memory import refit_footprint
from winnow.prune.methods.calibration import Weighted, split_sequences
from winnow.prune.refit import ridge
from winnow.prune.refit.layers import refit_layers
from winnow.prune.refit.ridge import Equations, fit_down_projections

import planning
import quantisers
import tiny
from peak_memory import PeakMemory

CALIBRATION = tiny.tokens([64, 50] * 64)
BY_POSITION = CALIBRATION.attention_mask * torch.tensor([1, 0.1, 1, 4] * 16)
WEIGHTED = [Weighted(CALIBRATION[::2], BY_POSITION[::2]), Weighted(CALIBRATION[1::2], 3 * BY_POSITION[1::2])]
EXPERTS, WIDTH, STREAM = 3, 4, 5
ROUNDING_OF_FP8 = 0.03  # the reported gain is from before the last layer's change is rounded
OFFLOAD = OffloadStore(10**9, None)


def equations(tokens, change, noise, seed):
    """Return equations in which each token uses two of three experts, and their features as one dense matrix."""
    generator = torch.Generator().manual_seed(seed)
    dense = torch.randn(tokens, EXPERTS, WIDTH, generator=generator)
    rows = [(torch.arange(tokens) % EXPERTS != expert).nonzero()[:, 0] for expert in range(EXPERTS)]
    dense[torch.arange(tokens), torch.arange(tokens) % EXPERTS] = 0
    error = torch.einsum("tei,edi->td", dense, change) + noise * torch.randn(tokens, STREAM, generator=generator)
    return Equations(
        OFFLOAD.put(error), {e: (used, OFFLOAD.put(dense[used, e])) for e, used in enumerate(rows)}
    ), dense.flatten(1)


def true_change():
    return torch.randn(EXPERTS, STREAM, WIDTH, generator=torch.Generator().manual_seed(0))


def test_sweeps_converge_to_the_joint_ridge_solution():
    fitting, dense = equations(60, true_change(), 0.5, seed=1)
    solver = ridge._Solver(true_change(), *(equations(60, true_change(), 0.5, seed=1)[0] for _ in range(2)))
    for _ in range(50):
        solver.sweep(0.5)
    energy = dense.square().sum(0)
    penalty = 0.5 * ((energy * energy.mean()).sqrt() + 1e-3 * energy.mean())
    expected = torch.linalg.solve(dense.T @ dense + penalty.diag(), dense.T @ fitting.error.get())
    assert_close(solver.change.flatten(0, 1), expected, rtol=1e-3, atol=1e-4)


def test_a_real_change_is_found_with_little_ridge():
    fitting, checking = (equations(300, true_change(), 0.01, seed)[0] for seed in (1, 2))
    change, fit = fit_down_projections(torch.zeros_like(true_change()), fitting, checking, OFFLOAD)
    assert fit.strength == min(ridge.STRENGTHS)
    assert (change / ridge.DAMPING - true_change()).norm() < 0.1 * true_change().norm()


def test_a_fit_that_does_not_carry_over_to_unseen_tokens_changes_nothing():
    fitting, checking = equations(30, true_change(), 0, seed=1)[0], equations(300, 0 * true_change(), 1, seed=2)[0]
    assert fit_down_projections(true_change(), fitting, checking, OFFLOAD) == (None, ridge.Fit(None, 1.0))


def test_checking_sequences_are_apart_and_the_budget_holds():
    (fitting, _), (checking, _) = split_sequences([Weighted.evenly(CALIBRATION)], 1000, seed=0)
    assert 1000 - 64 < fitting.count + checking.count <= 1000
    sequences = torch.cat([fitting.input_ids, checking.input_ids])
    assert len(checking) == 2 and len(sequences.unique(dim=0)) == len(sequences)


def refitted(source, planned, folder):
    fits, runner = {}, tiny.runner(source, batch_tokens=3072)  # three batches to fit on
    for index, tensors, fit in refit_layers(runner, planned, *split_sequences(WEIGHTED, 10**6, 0)):
        write_refit_layer(planned, folder, index, tensors)
        fits[index] = fit
    return replace(planned, refit_folder=folder), fits


@pytest.mark.parametrize("method", ["reconstruct", tiny.slow("m_smoe")])
def test_a_refit_changes_only_down_projections_and_lowers_kl_on_unseen_text(any_checkpoint, tmp_path, method):
    planned = planning.plan(any_checkpoint, planning.evidence(any_checkpoint, CALIBRATION[:4]), method, 4)
    plain = planning.write(planned, tmp_path / "plain")
    refit = planning.write(refitted(any_checkpoint, planned, tmp_path / "layers")[0], tmp_path / "refit")
    before, after = tiny.load(plain).state_dict(), tiny.load(refit).state_dict()
    assert {name.split(".")[-1] for name in before if not torch.equal(before[name], after[name])} == {"down_proj"}

    unseen = {"text": tiny.tokens([64] * 8, seed=1)}
    runners = [tiny.runner(folder, batch_tokens=512) for folder in (any_checkpoint, plain, refit)]
    original, *smaller = (final_states(runner, unseen, "test")["text"] for runner in runners)
    plain_kl, refit_kl = (divergence(*map(runners[1].logits, (original, states)))["kl"].mean() for states in smaller)
    assert refit_kl < plain_kl


@pytest.mark.parametrize(
    ("model_type", "changes", "target"),
    [
        ("granitemoe", {"residual_multiplier": 0.4}, "layers.2"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "layers.2"),
        ("glm4_moe", {}, "layers.2"),
        ("gpt_oss", {}, "layers.2"),
        ("llama4_text", {}, "layers.2"),
        tiny.slow("glm_moe_dsa", {}, "layers.2"),
        ("qwen3_moe", {"quantise": quantisers.block_fp8}, "layers.2"),
        # The stream is not linear in these experts' output.
        ("gemma4_text", {}, "layers.2.experts"),
        tiny.slow("deepseek_v4", {"mlp_layer_types": ["hash_moe", "moe", "hash_moe"]}, "layers.2.mlp.experts"),
        ("nemotron_h", {"layers_block_type": ["moe", "mamba", "moe"], "moe_latent_size": 24}, "layers.2.mixer.experts"),
    ],
)
def test_the_last_layers_reported_gain_is_that_of_the_written_model(model_type, changes, target, tmp_path):
    """It holds only if every earlier layer's change was carried forward exactly."""
    changes = dict(changes) if "layers_block_type" in changes else {"num_hidden_layers": 3, **changes}
    quantise = changes.pop("quantise", None)
    source = tiny.shared(model_type, **changes)
    source = quantise(tiny.copy(source, tmp_path / "source")) if quantise else source
    planned = planning.plan(source, planning.evidence(source, CALIBRATION[:4]), "reap", 4)
    planned, fits = refitted(source, planned, tmp_path / "layers")
    whole = planning.write(planned, tmp_path / "whole")
    write_refit_layer(planned, planned.refit_folder, 2, {})
    but_last = planning.write(planned, tmp_path / "but last")

    checking, counts = split_sequences(WEIGHTED, 10**6, 0)[1]
    assert len(counts[checking.attention_mask.bool()].unique()) == 6
    frequencies = CALIBRATION.input_ids[CALIBRATION.attention_mask.bool()].bincount()[checking.input_ids]
    frequencies[:, 0] = 1
    times = (counts / frequencies ** (2 / (4 + 2)))[checking.attention_mask.bool()]  # in layer 2

    def stream(folder):
        model, seen = quantisers.load(folder), []
        module = model.model.get_submodule(target)
        module.register_forward_hook(lambda _, __, output: seen.append(output[0] if type(output) is tuple else output))
        model(**vars(checking), use_cache=False)
        return seen[0].flatten(0, -2)[checking.attention_mask.flatten().bool()]

    wanted = stream(source)
    after, before = (((stream(f) - wanted).square().sum(1) / wanted.square().sum(1)) @ times for f in (whole, but_last))
    assert fits[2].error_share < 1
    assert fits[2].error_share == pytest.approx(float(after / before), rel=ROUNDING_OF_FP8 if quantise else 1e-3)


def bytes_per_added_token(model_type, dtype, measure):
    """Return how `measure(runner, refit)` and the estimate grow with the tokens. The weights and the batch drop out."""
    folder, sizes = tiny.shared(model_type, num_hidden_layers=2), []
    planned = planning.plan(folder, planning.evidence(folder, CALIBRATION[:1]), "reap", 4)
    for sequences in (8, 16):
        runner = tiny.runner(folder, batch_tokens=128, dtype=dtype)
        split = split_sequences([Weighted.evenly(tiny.tokens([128] * sequences))], 10**6, 0)
        measured = measure(runner, refit_layers(runner, planned, *split))
        footprint = refit_footprint(runner.weights.layout, dtype.itemsize, 4, 128 * sequences)
        sizes.append((measured, runner.budget.activation_bytes, footprint.device))
    return [(large - small) / (8 * 128) for small, large in zip(*sizes, strict=True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("model_type", "is_linear"), [("qwen3_moe", True), ("gemma4_text", False)])
def test_a_refit_stores_the_copies_of_the_activations_that_its_estimate_counts(model_type, is_linear, dtype):
    def measure(runner, refit):
        assert len(list(refit)) == 2
        return runner.offload.peak_total_bytes

    stored, estimated, _ = bytes_per_added_token(model_type, dtype, measure)
    stream, error, features = 32 * dtype.itemsize, 32 * 4, 2 * 16 * dtype.itemsize  # two experts of width 16 a token
    if is_linear:  # a layout does not tell which kind a model is, so the estimate is that of the other
        assert stored == 2 * stream + features + 9 / 8 * error and 0 <= estimated - stored < stream
    else:
        assert stored == estimated == 2 * stream + error + 7 / 8 * (stream + features)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma4_text"])
def test_a_refit_allocates_no_copy_that_its_estimate_leaves_out(model_type):
    def measure(_, refit):
        with PeakMemory() as memory:
            assert len(list(refit)) == 2
        return memory.peak

    allocated, activations, others = bytes_per_added_token(model_type, torch.float32, measure)
    assert activations <= allocated <= activations + others
