"""The estimates of each stage's memory hold for real models, and need no torch."""

import subprocess
import sys
from dataclasses import replace

import pytest

from winnow.engine.budget import Machine
from winnow.evaluate.memory import generation_needs, gguf_fidelity_needs
from winnow.model.architecture.layout import Layout
from winnow.model.checkpoint.weights import Weights
from winnow.prune import memory
from winnow.prune.observe.observer import observe

import tiny
from peak_memory import PeakMemory
from real_configs import QWEN

GB = 10**9
H100 = Machine(80 * GB, 128 * GB, 2, on_cpu=False)


def observing(layout, machine):
    sizes = {"tokens": 6 * 2048 * 2048, "seq_len": 2048, "probe_tokens": 4096, "sources": 6}
    return memory.observation_budget(layout, machine, **sizes).needs


def test_the_estimates_import_no_torch():
    modules = ", ".join(f"winnow.{package}.memory" for package in ("prune", "quantise", "evaluate"))
    code = f"import sys, {modules}; sys.exit(bool({{'torch', 'transformers'}} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_61_gb_of_weights_stay_on_an_80_gb_card_where_that_helps():
    needs = observing(QWEN, H100)
    assert needs.is_resident and 61 * GB < needs.device_bytes < 75 * GB and needs.least_device_bytes < 3 * GB
    assert not observing(QWEN, replace(H100, device_bytes=62 * GB)).is_resident
    assert not observing(QWEN, replace(H100, batch_tokens=2**17)).is_resident
    refit = memory.refit_budget(QWEN, H100, kept=64, tokens=262144, seq_len=2048).needs
    assert not refit.is_resident and refit.device_bytes < 30 * GB


@pytest.mark.parametrize(("weights_share", "is_resident"), [(61 / 80, True), (0.97, False)])
def test_the_runner_keeps_the_weights_loaded_if_the_estimate_says_so_and_stays_within_it(weights_share, is_resident):
    folder, tokens = tiny.shared("qwen3_moe", moe_intermediate_size=128, num_hidden_layers=5), tiny.tokens([32] * 6)
    weights_bytes = sum(tensor.nbytes for tensor in tiny.stored_tensors(folder).values())
    limit = int(weights_bytes / weights_share)
    runner = tiny.runner(folder, batch_tokens=64, memory_bytes=limit)
    sizes = {"tokens": tokens.count, "seq_len": 32, "probe_tokens": 16, "sources": 1}
    needs = memory.observation_budget(runner.weights.layout, Machine(limit, 0, 4, True, 64), **sizes).needs
    with PeakMemory() as measured:
        assert len(list(observe(runner, [tokens], 16, 0))) == 5
    assert needs == runner.budget.needs and runner.is_resident == is_resident
    assert measured.peak <= needs.device_bytes <= limit
    assert (measured.peak > 0.95 * weights_bytes) == is_resident


def test_activations_fill_host_memory_before_the_disk():
    stream = 6 * 2048 * 2048 * 4096
    roomy, tight = (observing(QWEN, Machine(40 * GB, host * GB, 2, False)) for host in (500, 0))
    spilled = tight.disk_bytes - roomy.disk_bytes
    assert stream - 40 * GB < spilled < stream and spilled < roomy.host_bytes - tight.host_bytes < 1.3 * spilled
    granted = observing(QWEN, Machine(40 * GB, roomy.host_bytes, 2, False))  # by a scheduler that was asked for it
    assert granted.disk_bytes == pytest.approx(roomy.disk_bytes, abs=2)


def test_a_model_too_large_to_generate_with_is_not_resident():
    card = replace(H100, device_bytes=40 * GB)
    whole, half = (generation_needs(QWEN, card, experts=experts) for experts in (128, 64))
    assert half.is_resident and not whole.is_resident
    assert whole.least_device_bytes - half.least_device_bytes == 64 * QWEN.expert_bytes
    assert memory.writing_needs(QWEN, experts=64).disk_bytes == QWEN.size_bytes - 64 * QWEN.expert_bytes


def test_a_layout_is_read_back_as_it_was_recorded():
    assert Layout.model_validate_json(QWEN.model_dump_json()) == QWEN


@pytest.mark.parametrize("name", ["granite", "glm"], ids=["tied", "untied"])
def test_the_parts_add_up_to_the_stock_models_parameters(checkpoint, name):
    parts, model = Weights(checkpoint(name)).layout.parts, tiny.load(checkpoint(name))
    assert parts.layers + parts.head + parts.embeddings == model.num_parameters()
    assert parts.head == (0 if name == "granite" else model.lm_head.weight.numel())
    assert parts.layers == sum(tensor.numel() for tensor in model.model.layers.parameters())


def test_a_gguf_files_fidelity_counts_the_whole_file_and_not_the_original():
    small, large = (
        gguf_fidelity_needs(QWEN, H100, file_bytes=size * GB, tokens=8192, seq_len=2048) for size in (11, 32)
    )
    assert 11 * GB < small.device_bytes < 20 * GB and small.host_bytes > 11 * GB
    assert large.device_bytes - small.device_bytes == large.host_bytes - small.host_bytes == 21 * GB
