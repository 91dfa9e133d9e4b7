"""Compare every tensor stage on the device with float32 on the CPU. It takes seconds, so run it before a long job."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from setting import Rows, Setting, random_tokens
from torch import Tensor

from winnow.checkpoint.apply import PlannedExperts
from winnow.checkpoint.plan import LayerPlan, Plan
from winnow.evaluate.fidelity import divergence, final_states
from winnow.formats.weights import Weights
from winnow.inference.decode.drafts import Draft, Sampler
from winnow.inference.decode.schedule import complete
from winnow.inference.load import load_model
from winnow.methods.calibration import Weighted, split_sequences
from winnow.methods.evidence import Evidence, ProbedLayer
from winnow.methods.planner import plan_layer
from winnow.methods.refit import refit_layers
from winnow.observe.observer import observe
from winnow.runtime.compute import Compute
from winnow.runtime.experts import all_outputs
from winnow.runtime.runner import LayerRunner


def with_the_cpu(setting: Setting) -> Rows:
    """Yield each stage's difference from the CPU's result.

    Rounding gives under 1% in float32. In bfloat16 it changes routes, plans and answers, so those need only run.
    """
    folder, cpu = setting.small("qwen3_moe"), Compute(torch.device("cpu"), torch.float32, 512, 10**9)
    expected = _outcomes(folder, cpu, setting.scratch, compiles=False)
    for dtype in (torch.float32, torch.bfloat16):
        compute = replace(cpu, device=torch.empty(0, device=setting.device).device, dtype=dtype)
        for stage, found in _outcomes(folder, compute, setting.scratch, compiles=True).items():
            difference = (found - expected[stage]).norm() / expected[stage].norm()
            yield f"{stage}, {compute.dtype_name}", f"differs by {difference:.2%}"
            if dtype == torch.float32 and not difference < 0.01:
                raise SystemExit(f"{stage} is wrong on {compute.device}.")
    yield from _offloaded(setting)


def _offloaded(setting: Setting) -> Rows:
    """Compare observation a layer at a time with the whole model's, which checks the copies that overlap kernels."""
    folder = setting.small("qwen3_moe", moe_intermediate_size=128, num_hidden_layers=8)
    machine = {"dtype": torch.float32, "batch_tokens": 64}
    whole = setting.runner(folder, 64, **machine)
    # There is room for two layers and some activations, and the host has room for some more.
    streamed = setting.runner(folder, 64, **machine, memory_bytes=1_500_000, host_bytes=600_000)
    tokens = random_tokens(whole, 128, 64)
    expected, found = (
        torch.stack([seen.statistics.output_sum for seen in observe(runner, [tokens], 64, 0)])
        for runner in (whole, streamed)
    )
    difference = (found - expected).norm() / expected.norm()
    tiers = ", ".join(tier for tier, size in streamed.offload.peak_bytes.items() if size)
    yield f"observe, a layer at a time ({tiers})", f"differs by {difference:.2%}"
    if not (streamed.budget.prefetches_layers and difference < 1e-4):
        raise SystemExit(f"Offloading is wrong on {setting.device}.")


def _outcomes(folder: Path, compute: Compute, scratch: Path, compiles: bool) -> dict[str, Tensor]:
    weights = Weights(folder)
    runner, layout = LayerRunner(weights, compute, scratch / "spill", 64), weights.layout
    tokens = random_tokens(runner, 64, 64)
    seen = next(observe(runner, [tokens], 512, 0, compiles=compiles))

    layer = runner.build_layer(seen.layer)
    run_all = partial(all_outputs, runner.experts_of(layer))
    probed = ProbedLayer(seen.probe.to(compute.device), weights.architecture.weights_of(layer), run_all)
    unprotected = torch.zeros(layout.experts, dtype=torch.bool)
    evidence = Evidence(seen.statistics.cpu(), layout.routing, unprotected, (0, 0), lambda: probed)
    kept = [plan_layer(method, evidence, 6)[0].keep for method in ("reconstruct", "razor", "ream")]

    plan = Plan(experts=6, layers=dict.fromkeys(layout.moe_layers, LayerPlan(keep=list(range(6)))))
    fits = refit_layers(
        runner, PlannedExperts(weights, plan).layer, *split_sequences([Weighted.evenly(tokens)], tokens.count, 0)
    )
    states = final_states(runner, {"": tokens[:4]}, "fidelity")[""]

    drafts = [Draft(row[: 20 + number]) for number, row in enumerate(tokens.input_ids[:5].tolist())]
    sampler = Sampler(lambda _: False, 16)
    for _ in complete(load_model(weights, compute), drafts, sampler, cache_tokens=1000, batch_tokens=512):
        pass  # the drafts are filled in place, and come back in the order in which they end
    outcomes = {
        "observe": seen.statistics.gated_norm_sum,
        "plan": kept,
        "refit": [fit.error_share for *_, fit in fits],
        "fidelity": divergence(runner.logits(states), runner.logits(states.roll(1, 0)))["kl"].mean(),
        "generate": [draft.tokens for draft in drafts],
    }
    return {stage: torch.as_tensor(outcome).cpu().double() for stage, outcome in outcomes.items()}
