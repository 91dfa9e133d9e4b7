"""Compare every tensor stage on the device with float32 on the CPU. Run it before a long job."""

from dataclasses import replace
from itertools import count

import torch
from setting import Rows, Setting, random_tokens
from stages import STAGES, Job, quantised

from winnow.engine.budget import stream_bytes
from winnow.engine.devices import CPU
from winnow.engine.runner import LayerRunner
from winnow.model.checkpoint.weights import Weights
from winnow.prune.memory import observation_budget
from winnow.prune.observe.observer import observe

_MOST_DIFFERENCE = {torch.float32: 0.01, torch.bfloat16: 0.1}
_OF_AN_FP8_ORIGINAL = ("load", "refit", "generate")  # the stages that decode or encode its weights


def with_the_cpu(setting: Setting) -> Rows:
    """Yield each stage's difference from the CPU's result.

    bfloat16 is checked too, since only it gets the grouped kernel. Its answers differ, and are not judged.
    """
    plain = setting.small("qwen3_moe", std=0.2, num_hidden_layers=2)  # large enough that every expert matters
    on_device = replace(setting.compute(Weights(plain)), batch_tokens=512)
    on_cpu = replace(on_device, device=CPU, dtype=torch.float32)
    fp8 = quantised(Job(plain, on_cpu, setting.scratch), "fp8")
    for label, folder, names in (("", plain, STAGES), (" from FP8", fp8, _OF_AN_FP8_ORIGINAL)):
        for name in names:
            expected = STAGES[name](Job(folder, on_cpu, setting.scratch)).double()
            for dtype, most in _MOST_DIFFERENCE.items():
                job = Job(folder, replace(on_device, dtype=dtype), setting.scratch)
                difference = (STAGES[name](job).cpu() - expected).norm() / expected.norm()
                yield f"{name}{label}, {job.compute.dtype_name}", f"differs by {difference:.2%}"
                if not difference < most and (name, dtype) != ("generate", torch.bfloat16):
                    raise SystemExit(f"{name}{label} is wrong on {on_device.device}.")
    yield from offloaded(setting)


def offloaded(setting: Setting) -> Rows:
    """Compare observation a layer at a time with the whole model's, which checks the copies that overlap kernels."""
    folder = setting.small("qwen3_moe", moe_intermediate_size=128, num_hidden_layers=8)
    machine = {"dtype": torch.float32, "batch_tokens": 64}
    whole = setting.runner(folder, 64, **machine)
    tokens = random_tokens(whole, 32, 64)
    streamed = setting.runner(folder, 64, **machine, **_limits_for_every_tier(whole, tokens.count))
    expected, found = (
        torch.stack([seen.statistics.output_sum for seen in observe(runner, [tokens], 64, 0)])
        for runner in (whole, streamed)
    )
    if not (streamed.budget.prefetches_layers and all(streamed.offload.peak_bytes.values())):
        raise RuntimeError(f"This check's limits left a path untried: {streamed.budget}")
    difference = (found - expected).norm() / expected.norm()
    yield "observe, a layer at a time (device, host, disk)", f"differs by {difference:.2%}"
    if not difference < 1e-4:
        raise SystemExit(f"Offloading is wrong on {setting.device}.")


def _limits_for_every_tier(runner: LayerRunner, tokens: int) -> dict[str, int]:
    """Return room for two layers and a part of the activations on the device, and for another part on the host."""
    layout, machine = runner.weights.layout, replace(runner.compute.machine, host_bytes=0)
    sizes = {"tokens": tokens, "seq_len": 64, "probe_tokens": 64, "sources": 1}
    part = tokens * stream_bytes(layout, machine.itemsize) // 4
    budgets = ((n, observation_budget(layout, replace(machine, device_bytes=n), **sizes)) for n in count(0, part // 8))
    size, budget = next(pair for pair in budgets if pair[1].prefetches_layers and pair[1].device_room > part)
    return {"memory_bytes": size, "host_bytes": budget.needs.host_bytes + part}
