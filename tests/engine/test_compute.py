"""The device and its memory are chosen from the machine. Torch's answers about a GPU are simulated."""

import warnings

import pytest
import torch
from torch import nn

from winnow.engine import backends, compute
from winnow.engine.background import BackgroundWorker
from winnow.engine.compute import choose_compute
from winnow.engine.devices import CPU, float64_device, grouped_loop_reason
from winnow.errors import WinnowError

import tiny


@pytest.mark.parametrize(
    ("device_gb", "host_gb", "expected"), [(3, 5, (3e9, 5e9)), (3, None, (3e9, 0)), (None, 5, (5e9, 0))]
)
def test_a_cpus_memory_is_split_only_when_both_limits_are_given(device_gb, host_gb, expected):
    chosen = choose_compute("float32", 1, "float32", "cpu", max_memory_gb=device_gb, max_host_memory_gb=host_gb)
    assert (chosen.memory_bytes, chosen.host_bytes) == expected


@pytest.fixture
def gpu_host(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(compute, "_DEVICE_FOLDER", tmp_path)
    monkeypatch.setattr(torch.version, "hip", None)
    for name in compute._VISIBILITY:
        monkeypatch.delenv(name, raising=False)


def test_a_gpu_that_torch_cannot_reach_is_an_error_unless_it_is_not_wanted(gpu_host, tmp_path, monkeypatch):
    def current_accelerator(check_available=False):
        if not check_available:
            return torch.device("cuda")
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return None

    monkeypatch.setattr(torch.accelerator, "current_accelerator", current_accelerator)
    with pytest.raises(WinnowError, match=r"device=auto: .*driver on your system is too old.*device=cpu"):
        choose_compute("float32", 1, "float32")
    assert choose_compute("float32", 1, "float32", "cpu").device == CPU
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert choose_compute("float32", 1, "float32").device == CPU
    (tmp_path / "nvidia0").unlink()
    assert choose_compute("float32", 1, "float32").device == CPU


def test_a_torch_for_cpus_on_a_gpu_host_is_warned_of(gpu_host, monkeypatch, caplog):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    assert choose_compute("float32", 1, "float32").device == CPU and "built for CPUs only" in caplog.text


def test_a_device_that_fails_is_not_taken_for_one_without_float64():
    with pytest.raises(RuntimeError, match="meta"):  # which can't give a value
        float64_device(torch.device("meta"))


@pytest.mark.parametrize(
    ("capability", "dtype", "reason"),
    [
        ((9, 0), torch.bfloat16, None),
        ((10, 0), torch.bfloat16, None),
        ((9, 0), torch.float16, "in float16"),
        ((8, 0), torch.bfloat16, "at compute capability 8.0"),
        ((12, 0), torch.bfloat16, "at compute capability 12.0"),
    ],
)
def test_the_gpus_on_which_grouped_products_are_a_loop(capability, dtype, reason):
    assert grouped_loop_reason(capability, dtype, is_rocm=False) == reason


class OnCuda(nn.Parameter):
    """Claims to be on a GPU, while whatever is computed from it is a plain tensor."""

    device = torch.device("cuda")


@pytest.mark.parametrize(("capability", "count"), [((8, 0), 1), ((9, 0), 0)], ids=["A100", "H100"])
def test_the_user_is_told_once_that_the_experts_run_in_a_loop(capability, count, monkeypatch, caplog):
    runner = tiny.runner(tiny.shared("qwen3_moe"), dtype=torch.bfloat16)
    experts = runner.experts_of(runner.layer(0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: capability)
    monkeypatch.setattr(backends, "_can_group", {})
    backends._warn_of_hidden_loop.cache_clear()
    hidden = OnCuda(torch.ones(4, runner.weights.layout.width, dtype=torch.bfloat16), requires_grad=False)
    assert backends.can_group(experts, hidden) and backends.can_group(experts, hidden)
    assert caplog.text.count("one by one at compute capability 8.0") == len(caplog.records) == count


def test_background_work_on_a_cpu_takes_one_thread_and_leaves_the_callers():
    torch.set_num_threads(2)
    try:
        assert (BackgroundWorker(CPU).submit(torch.get_num_threads).result(), torch.get_num_threads()) == (1, 2)
    finally:
        torch.set_num_threads(1)
