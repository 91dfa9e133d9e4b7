"""Measure observation's speed and memory."""

import subprocess
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import median

import torch
from setting import QWEN_DEPTH, Rows, Setting, random_tokens
from torch.profiler import profile
from transformers import AutoModelForCausalLM

from winnow.data.tokens import Tokens
from winnow.engine.budget import bytes_per_token
from winnow.engine.devices import free_host_memory
from winnow.engine.runner import LayerRunner
from winnow.prune.memory import observation_budget
from winnow.prune.observe.observer import observe

_ROUNDS = 3


def run(
    runner: LayerRunner, tokens: Tokens, compiles: bool = False, probe_tokens: int = 4096
) -> dict[int, torch.Tensor]:
    seen = observe(runner, [tokens], probe_tokens, 0, compiles=compiles)
    return {result.layer: result.statistics.gated_norm_sum for result in seen}


def beside_peers(setting: Setting) -> Rows:
    """Time observation beside the stock forward pass and llm-compressor.

    On an accelerator, four layers stand for 48, so the stock pass is given no head, which would weigh too much.
    """
    length, sequences = (512, 16) if setting.on_cpu else (2048, 128)
    runner = setting.runner(setting.model, length)
    tokens, *rounds = (random_tokens(runner, sequences, length, seed) for seed in range(1 + _ROUNDS))
    compute, scale = runner.compute, 1 if setting.on_cpu else runner.depth / QWEN_DEPTH

    def speed(seconds: float) -> str:
        return f"{tokens.count * scale / seconds:,.0f} tokens/s, {stock / seconds:.2f} x stock"

    model = AutoModelForCausalLM.from_pretrained(
        setting.model, dtype=compute.dtype, device_map=compute.device, experts_implementation="grouped_mm"
    )
    forward = model if setting.on_cpu else model.model

    @torch.no_grad()
    def stock_pass(sequences: Tokens, forward: Callable[..., object] = forward) -> None:
        for batch in sequences.split(compute.batch_tokens):
            forward(input_ids=batch.input_ids.to(compute.device), use_cache=False)

    stock_pass(tokens[:1])
    for compiles in (False,) if setting.on_cpu else (False, True):
        name, work = "Winnow, compiled" if compiles else "Winnow", partial(run, runner, compiles=compiles)
        first = setting.seconds(partial(work, tokens))
        # In turns, so that a shared host's changing load falls on both. New tokens each time, as in a calibration set.
        turns = [[setting.seconds(partial(timed, new)) for timed in (stock_pass, work)] for new in rounds]
        stock, steady = map(median, zip(*turns, strict=True))
        yield f"stock forward pass, {compute.dtype_name}, {compute.batch_tokens} tokens a batch", speed(stock)
        yield f"{name}, with start-up", speed(first)
        yield f"{name}, steady", speed(steady)
    if setting.on_cpu:  # whose 16-bit kernels are built for each number of rows that an expert gets
        batch = tokens[: max(1, compute.batch_tokens // length)]
        theirs, ours = (min(setting.seconds(partial(timed, batch)) for _ in range(4)) for timed in (stock_pass, work))
        yield "Winnow on one batch over and over, so that no kernel is built", f"{theirs / ours:.2f} x stock"
    del model, forward, stock_pass
    if not setting.on_cpu:
        plain, fast = (run(runner, tokens, compiles)[0] for compiles in (False, True))
        yield "compiled against plain, first layer's largest difference", f"{(fast / plain - 1).abs().max():.2%}"
    if setting.given.profile:
        with profile() as profiled:
            work(tokens)
        order = "self_cpu_time_total" if setting.on_cpu else "self_device_time_total"
        yield "profile", "\n" + profiled.key_averages().table(order, row_limit=8)
    del runner, work
    if python := setting.given.peer_python:
        script, batch = Path(__file__).with_name("llm_compressor.py"), max(1, compute.batch_tokens // length)
        arguments = (setting.model, compute.device, compute.dtype_name, sequences, length, batch)
        done = subprocess.run(
            [python, "-P", script, *map(str, arguments)], capture_output=True, text=True, cwd=setting.scratch
        )
        yield (
            "llm-compressor",
            f"failed: {done.stderr[-500:]}" if done.returncode else speed(float(done.stdout.split()[-1])),
        )


def layer_at_a_time(setting: Setting) -> Rows:
    """Time two million tokens with too little memory for the model, and the activations in host memory or on disk."""
    whole = setting.runner(setting.model_for_many_tokens, 512)
    tokens = random_tokens(whole, 4096, 512)
    run(whole, tokens[:64])
    seconds = setting.seconds(partial(run, whole, tokens))
    yield "whole model", f"{tokens.count / seconds:,.0f} tokens/s"
    # The device is told that it has one byte too few to keep all layers loaded.
    layout, machine = whole.weights.layout, whole.compute.machine
    sizes = {"tokens": tokens.count, "seq_len": 512, "probe_tokens": 4096, "sources": 1}

    def is_resident(device_bytes: int) -> bool:
        return observation_budget(layout, replace(machine, device_bytes=device_bytes), **sizes).needs.is_resident

    memory = bisect_left(range(machine.device_bytes), True, key=is_resident) - 1
    for place, host_bytes in {"in host memory": free_host_memory(), "on disk": 0}.items():
        limits = {"memory_bytes": memory, "host_bytes": host_bytes, "batch_tokens": machine.batch_tokens}
        taken = setting.seconds(partial(run, setting.runner(setting.model_for_many_tokens, 512, **limits), tokens))
        speed = f"{tokens.count / taken:,.0f} tokens/s, {seconds / taken:.2f} x whole"
        yield f"a layer at a time, activations {place}", speed


def ten_times_the_tokens(setting: Setting) -> Rows:
    runner = setting.runner(setting.model_for_many_tokens, 512)
    few, many = (
        partial(run, runner, random_tokens(runner, count * runner.compute.batch_tokens // 512, 512))
        for count in (8, 80)
    )
    few()
    seconds = [min(setting.seconds(work) for _ in range(3)) for work in (few, many)]
    yield "time", f"{seconds[1] / seconds[0]:.2f} x"
    yield "peak memory beside the weights", f"{peak_bytes(setting, many) / peak_bytes(setting, few):.2f} x"


def memory_estimate(setting: Setting) -> Rows:
    common = {"hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
    shapes = {
        "qwen3_moe": {"moe_intermediate_size": 192, "num_experts": 64, "num_experts_per_tok": 8},
        "mixtral": {"intermediate_size": 1792, "head_dim": 64, "sliding_window": None},
        "gpt_oss": {"intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 4, "head_dim": 64},
    }
    for model_type, changes in shapes.items():
        runner = setting.runner(setting.small(model_type, **common, **changes), 1024, batch_tokens=4096)
        work = partial(run, runner, random_tokens(runner, 4, 1024), probe_tokens=64)
        work()
        shape = runner.weights.layout.shape
        estimate = 4096 * bytes_per_token(shape, runner.compute.dtype.itemsize, 1024, not setting.on_cpu)
        yield f"{model_type}: the estimate against the peak", f"{estimate / peak_bytes(setting, work):.2f} x"


def peak_bytes(setting: Setting, work: Callable[[], object]) -> int:
    """Return the peak of what torch's allocator hands out during `work`."""
    if not setting.on_cpu:
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        work()
        return torch.accelerator.max_memory_allocated() - before
    with profile(profile_memory=True) as profiled:
        work()
    events = (event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
