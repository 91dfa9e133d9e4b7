"""A model that does not fit gives what one that fits does."""

import logging
import threading
import weakref
from collections import Counter
from concurrent.futures import wait
from functools import partial

import psutil
import pytest
import torch
from torch.testing import assert_close

from winnow.engine import offload
from winnow.engine.background import BackgroundWorker
from winnow.engine.devices import free_host_memory
from winnow.engine.layers import LayerLoader
from winnow.engine.offload import OffloadStore
from winnow.engine.sweep import Step
from winnow.errors import WinnowError
from winnow.evaluate.fidelity import final_states
from winnow.prune.methods.calibration import Weighted, split_sequences
from winnow.prune.observe.observer import observe
from winnow.prune.refit import ridge
from winnow.prune.refit.layers import refit_layers

import planning
import tiny

SOURCES = [tiny.tokens([64, 50] * 12), tiny.tokens([30, 64, 9], seed=1)]
MIXED_LAYERS = [
    "deepseek_v3",  # dense and sparse
    "gpt_oss",  # sliding and full attention
    tiny.slow("qwen3_next"),  # linear and full attention
    tiny.slow("glm_moe_dsa"),  # an index handed from layer to layer
]


@pytest.fixture(scope="module", params=MIXED_LAYERS)
def source(request):
    return tiny.shared(request.param)


def compare(source, work, stays_loaded=True):
    whole = tiny.runner(source, batch_tokens=512)
    streamed = tiny.runner(source, batch_tokens=512, memory_bytes=tiny.too_little_memory(source))
    assert_close(work(streamed), work(whole), rtol=0, atol=0)
    assert whole.is_resident == stays_loaded and not whole.offload.files_written
    assert streamed.offload.files_written and not streamed.is_resident
    assert not list(streamed.scratch.iterdir())


def observed(runner, sources=SOURCES):
    seen = observe(runner, sources, 100, 0)
    return {(layer.source, layer.layer): (vars(layer.statistics), vars(layer.probe)) for layer in seen}


def test_statistics_and_probes_agree(source):
    compare(source, observed)


def test_fidelity_agrees(source):
    compare(source, lambda runner: final_states(runner, dict(enumerate(SOURCES)), "test"))


def test_a_refit_agrees(source):
    planned = planning.plan(source, planning.evidence(source, SOURCES[1]), "reap", 4)

    def work(runner):
        layers = refit_layers(runner, planned, *split_sequences([Weighted.evenly(SOURCES[0])], 10**6, 0))
        changed = {index: tensors["down"] for index, tensors, _ in layers if tensors}
        assert changed
        return changed

    compare(source, work, stays_loaded=False)  # a refit visits each layer once


def watch_loads(monkeypatch):
    """Return a list that gets, for each layer that is read, its index, the layers still alive, and its thread."""
    build, weights, loads = LayerLoader.build, [], []

    def watched(self, index):
        loads.append((index, sum(weight() is not None for weight in weights), threading.current_thread()))
        layer = build(self, index)
        weights.append(weakref.ref(max(layer.parameters(), key=torch.numel)))
        return layer

    monkeypatch.setattr(LayerLoader, "build", watched)
    return loads


def test_each_layer_is_read_once_and_let_go_before_the_next(source, monkeypatch):
    runner = tiny.runner(source, batch_tokens=512, memory_bytes=tiny.too_little_memory(source))
    loads = watch_loads(monkeypatch)
    assert observed(runner)
    assert [load[:2] for load in loads] == [(index, 0) for index in range(runner.depth)]


# A machine that has room for two of this model's layers and a part of its activations, but not for all its layers.
WIDE = {"moe_intermediate_size": 128, "num_hidden_layers": 5}
SCALED_DOWN = {"batch_tokens": 64, "memory_bytes": 1_200_000}
MANY = [tiny.tokens([32] * 64)]


def test_the_next_layer_is_read_while_one_runs_and_no_more(monkeypatch):
    runner, loads = tiny.runner(tiny.shared("qwen3_moe", **WIDE), **SCALED_DOWN), watch_loads(monkeypatch)
    prefetch = LayerLoader.prefetch

    def finished(self, index):  # or a tiny layer may run and be freed before the reading thread starts
        prefetch(self, index)
        wait(self._prefetched.values())

    monkeypatch.setattr(LayerLoader, "prefetch", finished)
    assert observed(runner, [MANY[0][:4]])
    assert [load[:2] for load in loads] == [(0, 0), *((index, 1) for index in range(1, runner.depth))]
    assert threading.current_thread() not in [thread for *_, thread in loads[1:]]


def test_a_layer_that_does_not_fit_beside_another_is_read_after_it(monkeypatch):
    folder, sources, build = tiny.shared("qwen3_moe", **WIDE), [MANY[0][:4]], LayerLoader.build
    expected, main, failures = observed(tiny.runner(folder), sources), threading.current_thread(), []

    def failing(self, index):
        if threading.current_thread() is not main:
            failures.append(index)
            raise torch.OutOfMemoryError
        return build(self, index)

    monkeypatch.setattr(LayerLoader, "build", failing)
    assert_close(observed(tiny.runner(folder, **SCALED_DOWN), sources), expected, rtol=0, atol=0)
    assert failures


def test_activations_fill_the_device_then_host_memory_then_the_disk(caplog):
    folder = tiny.shared("qwen3_moe", **WIDE)
    runner = tiny.runner(folder, **SCALED_DOWN, host_bytes=280_000)
    with caplog.at_level(logging.INFO, "winnow"):
        assert_close(observed(runner, MANY), observed(tiny.runner(folder), MANY), rtol=0, atol=0)
    peaks, budget, batch_bytes = runner.offload.peak_bytes, runner.budget, 64 * 32 * 4
    assert 0 < budget.device_room - peaks["device"] < batch_bytes < peaks["device"]
    assert 0 < budget.host_room - peaks["host"] < batch_bytes < peaks["host"]
    assert peaks["disk"] > batch_bytes
    assert runner.offload.peak_total_bytes == budget.activation_bytes == MANY[0].count * 32 * 4 + batch_bytes
    assert "{device} bytes on the device, {host} in host memory and {disk} on disk".format(**peaks) in caplog.text


def test_the_next_batch_is_fetched_and_the_last_is_stored_while_one_runs(monkeypatch):
    """Each copy meets the middle batch's forward pass at a barrier, which breaks if they run in turn."""
    runner = tiny.runner(tiny.shared("qwen3_moe", **WIDE), batch_tokens=32)
    batches = list(runner.batches(MANY[0][:3]))
    step = Step(runner, range(1, 2), batches)
    runner.offload.set_limits(0, 0)
    Step(runner, range(1), batches).advance()
    expected = [runner.through(step.layers, batch).hidden.clone() for batch in batches]
    barrier, last, calls = threading.Barrier(3, timeout=60), batches[2].outputs[0], Counter()

    def meeting(function, at_call):
        def run(*arguments):
            calls[function] += 1
            if calls[function] == at_call:
                barrier.wait()
            return function(*arguments)

        return run

    monkeypatch.setattr(offload, "_write_file", meeting(offload._write_file, at_call=1))
    monkeypatch.setattr(last, "get", meeting(last.get, at_call=1))
    step.layer.mlp.forward = meeting(step.layer.mlp.forward, at_call=2)
    step.advance()
    assert_close([batch.hidden for batch in batches], expected, rtol=0, atol=0)
    assert sorted(calls.values()) == [1, 3, 3]


def test_an_accelerator_that_is_not_cuda_is_used_by_one_thread_at_a_time():
    submitted = threading.Event()
    future = BackgroundWorker(torch.device("mps")).submit(partial(submitted.wait, 0.05))
    submitted.set()
    assert future.result() is False


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma4_text"])
def test_a_refit_in_host_memory_agrees_and_needs_no_disk(model_type):
    folder, sequences = tiny.shared(model_type), split_sequences([Weighted.evenly(SOURCES[0])], 10**6, 0)
    planned = planning.plan(folder, planning.evidence(folder, SOURCES[1]), "reap", 4)
    whole = tiny.runner(folder, batch_tokens=512)
    hosted = tiny.runner(folder, batch_tokens=512, memory_bytes=tiny.too_little_memory(folder), host_bytes=10**9)
    found, expected = ([fit[:2] for fit in refit_layers(runner, planned, *sequences)] for runner in (hosted, whole))
    assert_close(found, expected, rtol=0, atol=0)
    assert hosted.offload.peak_bytes["host"] and not hosted.offload.files_written


def test_a_layer_larger_than_the_memory_is_refused(source):
    with pytest.raises(WinnowError, match="max_memory_gb=1e-06: layer 0 alone"):
        tiny.runner(source, memory_bytes=1000).layer(0)


def test_a_store_that_cannot_write_names_the_file(tmp_path):
    (tmp_path / "scratch").touch()
    with pytest.raises(WinnowError, match=r"scratch/.*\.bin can't be written"):
        OffloadStore(0, tmp_path / "scratch").put(torch.ones(2))


def test_a_write_that_fails_in_the_background_stops_the_stage(checkpoint):
    runner = tiny.runner(
        checkpoint("granite"), batch_tokens=512, memory_bytes=tiny.too_little_memory(checkpoint("granite"))
    )
    runner.scratch.rmdir()
    runner.scratch.touch()
    with pytest.raises(WinnowError, match=r"\.bin can't be written"):
        observed(runner, SOURCES[1:])


@pytest.mark.parametrize(
    ("listing", "limit"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_a_jobs_memory_limit_counts_and_not_the_hosts(tmp_path, listing, limit):
    allowed = psutil.Process().memory_info().rss + 10**8
    files = {"proc/self/cgroup": listing, "sys/fs/cgroup/job/step/memory.max": "max", f"sys/fs/cgroup/{limit}": allowed}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert free_host_memory(tmp_path) == pytest.approx(10**8, rel=0.1)


def test_a_refits_error_is_the_last_to_leave_the_device(monkeypatch):
    folder, tokens = tiny.shared("qwen3_moe", num_hidden_layers=2), tiny.tokens([32] * 64)
    planned = planning.plan(folder, planning.evidence(folder, SOURCES[1]), "reap", 4)
    error_bytes, tiers, sweep = tokens.count * 32 * 4, set(), ridge._Solver.sweep

    def watched(self, strength):
        tiers.update((self._fitting.error.tier, self._checking.error.tier))
        sweep(self, strength)

    monkeypatch.setattr(ridge._Solver, "sweep", watched)
    runner = tiny.runner(folder, batch_tokens=64, memory_bytes=1_600_000, host_bytes=10**9)
    assert list(refit_layers(runner, planned, *split_sequences([Weighted.evenly(tokens)], 10**6, 0)))
    assert 1.2 * error_bytes < runner.budget.device_room < 2 * error_bytes  # the two streams alone would fill it
    assert tiers == {"device"} and runner.offload.peak_bytes["host"] > error_bytes
    assert runner.offload.peak_bytes["device"] <= runner.budget.device_room
