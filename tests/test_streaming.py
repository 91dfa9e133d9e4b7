"""A model that does not fit gives what one that fits does."""

import gc
import weakref

import psutil
import pytest
import torch
from torch.testing import assert_close

from winnow.errors import WinnowError
from winnow.evaluate.fidelity import final_states
from winnow.methods.refit import refit_layers, split_sequences
from winnow.observe.observer import observe
from winnow.runtime.host_memory import free_host_memory
from winnow.runtime.offload import OffloadStore

import planning
import tiny

SOURCES = [tiny.tokens([64, 50] * 12), tiny.tokens([30, 64, 9], seed=1)]
MIXED_LAYERS = {
    "dense and sparse": "deepseek_v3",
    "sliding and full attention": "gpt_oss",
    "linear and full attention": "qwen3_next",
    "an index handed from layer to layer": "glm_moe_dsa",
}


@pytest.fixture(scope="module", params=MIXED_LAYERS)
def source(request, tmp_path_factory):
    return tiny.synthetic(MIXED_LAYERS[request.param], tmp_path_factory.mktemp("mixed"))


def compare(source, work):
    whole = tiny.runner(source, batch_tokens=512)
    streamed = tiny.runner(source, batch_tokens=512, memory_bytes=tiny.too_little_memory(source))
    assert_close(work(streamed), work(whole), rtol=1e-5, atol=1e-6)
    assert whole.is_resident and not whole.offload.files_written
    assert streamed.offload.files_written and not streamed.is_resident
    gc.collect()
    assert not list(streamed.scratch.iterdir())


def test_statistics_and_probes_agree(source):
    def work(runner):
        seen = observe(runner, SOURCES, 100, 0, int)
        return {(own.source, own.layer): (vars(own.statistics), vars(own.probe)) for own in seen}

    compare(source, work)


def test_fidelity_agrees(source):
    compare(source, lambda runner: final_states(runner, dict(enumerate(SOURCES)), "test"))


def test_a_refit_agrees(source):
    planned = planning.plan(source, planning.evidence(source, SOURCES[1]), "reap", 4)

    def work(runner):
        layers = refit_layers(runner, planned.layer, *split_sequences([(SOURCES[0], 1)], 10**6, 0))
        changed = {index: tensors["down"] for index, tensors, _ in layers if tensors}
        assert changed
        return changed

    compare(source, work)


def test_each_layer_is_read_once_and_let_go_before_the_next(source, monkeypatch):
    runner, weights_read = tiny.runner(source, memory_bytes=tiny.too_little_memory(source)), []
    build = runner.build_layer

    def watched(index):
        assert not any(weight() is not None for weight in weights_read)
        layer = build(index)
        weights_read.append(weakref.ref(max(layer.parameters(), key=torch.numel)))
        return layer

    monkeypatch.setattr(runner, "build_layer", watched)
    assert list(observe(runner, SOURCES, 100, 0, int))
    assert len(weights_read) == runner.depth


def test_a_layer_larger_than_the_memory_is_refused(source):
    with pytest.raises(WinnowError, match="max_memory_gb=1e-06: layer 0 alone"):
        tiny.runner(source, memory_bytes=1000).layer(0)


def test_a_shelf_that_cannot_write_names_the_file(tmp_path):
    (tmp_path / "scratch").touch()
    with pytest.raises(WinnowError, match=r"scratch/.*\.bin can't be written"):
        OffloadStore(0, tmp_path / "scratch").put(torch.ones(2))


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
