"""Every tensor stage runs on the stand-in accelerator, and gives what it gives on the CPU.

A test that is marked `with_accelerator` runs in another process, where the stand-in is installed.
"""

import json
import multiprocessing
import os
import random
import shutil
import string
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, wraps
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from winnow.engine.background import BackgroundWorker
from winnow.engine.compute import choose_compute
from winnow.engine.devices import CPU
from winnow.engine.garbage_collector import collect_rarely
from winnow.evaluate.inference.load import load_model
from winnow.model.checkpoint import weights as weights_module
from winnow.model.checkpoint.weights import Weights
from winnow.model.tensors import transfer
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.plan import LayerPlan, Plan

import accelerator
import gguf_models
import quantisers
import tiny
from paths import ROOT
from project import Project
from published_formats import QUICK, SOURCES

BENCHMARKS = ROOT / "benchmarks"
DEVICE = f"{accelerator.NAME}:1"  # not the first, where whatever names no device goes


@cache
def process():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=collect_rarely)
    pool.submit(set_up_process).result()
    return pool


@pytest.fixture(scope="module", autouse=True)
def ended_process():
    yield
    if process.cache_info().currsize:
        process().shutdown()
    process.cache_clear()


def set_up_process():
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    sys.path.insert(0, str(BENCHMARKS / "speed"))
    torch.set_num_threads(1)
    accelerator.install()


def run_by_name(name, arguments):
    return globals()[name].__wrapped__(**arguments)


def with_accelerator(test):
    @wraps(test)
    def run(**arguments):
        return process().submit(run_by_name, test.__name__, arguments).result()

    return run


def compute():
    return choose_compute("float32", 0, "float32", DEVICE, batch_tokens=256)


def counted(work):
    with accelerator.counting() as counts:
        work()
    return counts


def reading_in_parallel():
    return patch("torch.get_num_threads", return_value=3)


def run_stage(stage, folder, scratch, sequences=12, **changes):
    from stages import STAGES, Job

    return STAGES[stage](Job(folder, replace(compute(), **changes), scratch, sequences)).cpu()


@with_accelerator
def test_the_stand_in_refuses_and_counts_as_a_gpu_would():
    there, here = torch.ones(3, device=DEVICE), torch.ones(3)
    other = there.to(f"{accelerator.NAME}:0")
    for mixed in (lambda: there + here, lambda: there + other, lambda: here[there.long()], lambda: here.add_(there[0])):
        with pytest.raises(RuntimeError, match="on one device"):
            mixed()
    assert +counted(lambda: (there * torch.tensor(2.0))[1:].sum()) == {"launches": 2}
    assert all(counted(wait)["waits"] == 1 for wait in (there[0].item, there.nonzero, lambda: there[there > 0]))
    pinned = torch.empty(3, pin_memory=True)
    copies = there.cpu, there.tolist, *(lambda t=t: t.to(DEVICE, non_blocking=True) for t in (here, pinned))
    assert [counted(copy)["blocking"] for copy in copies] == [1, 1, 1, 0]


@with_accelerator
def test_a_job_and_its_threads_use_its_device_and_no_attention_of_cudnn():
    torch.accelerator.set_device_index(0)
    torch.backends.cuda.enable_cudnn_sdp(True)
    worker = BackgroundWorker(compute().device)
    assert torch.accelerator.current_device_index() == 1
    assert worker.submit(torch.accelerator.current_device_index).result() == 1
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@with_accelerator
def test_a_whole_model_gets_no_kernels_from_the_hub():
    with patch.dict(os.environ, USE_HUB_KERNELS="YES"):
        model = load_model(Weights(tiny.shared("qwen3_moe", num_hidden_layers=2)), compute())
    assert not model.use_kernels and str(model.device) == DEVICE


@with_accelerator
def test_a_quantised_model_is_decoded_on_the_device_after_transformers_has_reserved_its_room(tmp_path):
    """transformers allocates a whole model's memory first. With the decoded weights there, it would need twice that."""
    folder = quantisers.block_fp8(tiny.synthetic("qwen3_moe", tmp_path / "model", moe_intermediate_size=64))
    weights, sent_before = Weights(folder), []
    with (
        accelerator.counting() as counts,
        patch(
            "transformers.modeling_utils.caching_allocator_warmup", lambda *_: sent_before.append(counts["bytes_in"])
        ),
    ):
        model = load_model(weights, compute())
    assert sent_before == [0] and not counts["bytes_out"] and counts["bytes_in"] < 1.1 * weights.layout.size_bytes
    ids = tiny.tokens([12, 12]).input_ids
    assert_close(model(ids.to(DEVICE)).logits.cpu(), quantisers.load(folder)(ids).logits, rtol=1e-4, atol=1e-4)


FAMILIES = ["deepseek_v3", "gemma4_text", "gpt_oss", "llama4_text", "nemotron_h", "qwen3_next"]
MAIN_STAGES = ["observe", "plan reconstruct", "refit", "importance", "fidelity", "generate"]


@pytest.mark.parametrize(
    ("model_type", "stage"),
    [
        *(("granitemoe", stage) for stage in MAIN_STAGES),
        tiny.slow("granitemoe", "quantise int4"),
        tiny.slow("granitemoe", "round ggml"),
        tiny.slow("granitemoe", "sensitivity"),
        *(tiny.slow(model_type, stage) for model_type in FAMILIES for stage in MAIN_STAGES),
    ],
)
@with_accelerator
def test_a_stage_agrees_with_the_cpu(model_type, stage, tmp_path):
    folder = tiny.shared(model_type, **({"num_hidden_layers": 2} if model_type == "granitemoe" else {}))
    expected, found = run_stage(stage, folder, tmp_path, device=CPU), []
    assert counted(lambda: found.append(run_stage(stage, folder, tmp_path)))["launches"] > 100
    assert_close(found[0], expected, rtol=1e-3, atol=1e-5)


@with_accelerator
def test_a_layer_takes_a_few_transfers_whatever_its_experts(tmp_path):
    def reading(experts):
        folder = tiny.synthetic("qwen3_moe", tmp_path / str(experts), num_hidden_layers=1, num_experts=experts)
        return counted(lambda: Weights(folder).experts(0, device=compute().device))

    few, many = reading(8), reading(128)
    assert few["copies"] == many["copies"] == 4 and not many["blocking"]  # the router, and three projections
    assert few["launches"] == many["launches"]


@pytest.mark.slow
@with_accelerator
def test_rounding_a_layer_takes_no_more_launches_with_more_experts(tmp_path):
    def launches(experts):
        folder = tiny.synthetic("qwen3_moe", tmp_path / str(experts), num_hidden_layers=1, num_experts=experts)
        return counted(lambda: run_stage("quantise int4", folder, tmp_path, 4))["launches"]

    assert launches(128) <= launches(32)


@pytest.mark.slow
@gguf_models.needs_llama_cpp
def test_rounding_a_gguf_file_takes_no_more_launches_with_more_experts(tmp_path):
    def launches(experts):
        (folder := tmp_path / str(experts)).mkdir()
        model = gguf_models.save("granite", folder / "model", num_hidden_layers=1, num_local_experts=experts)
        return gguf_launches(project=Project(folder, model))

    assert launches(32) <= launches(8)


@with_accelerator
def gguf_launches(project):
    config = {"gguf_converter": gguf_models.CONVERTER, "ratio": 0, "fidelity": False, "device": DEVICE}
    config |= {"format": "Q6_K", "tensor_types": "_exps=IQ2_S,attn=Q4_K"}  # so that both files have the same types
    return counted(lambda: project.make(**config))["launches"]


@with_accelerator
def test_a_tensor_larger_than_a_transfer_arrives_whole():
    tensors = list(torch.randn(5, 7, 9, generator=torch.Generator().manual_seed(0)).bfloat16().mT)
    with (
        patch.multiple(transfer, TRANSFER_BYTES=100, _CHUNK_BYTES=40),
        reading_in_parallel(),
        accelerator.counting() as counts,
    ):
        stacked = transfer.stack_on(compute().device, tensors)
    assert torch.equal(stacked.cpu(), torch.stack(tensors)) and counts["copies"] >= 7


@pytest.mark.parametrize("name", [name if name in QUICK else tiny.slow(name) for name in [*SOURCES, "mxfp4"]])
@with_accelerator
def test_quantised_experts_are_sent_packed_and_decoded_on_the_device(name, tmp_path):
    model_type, quantise = SOURCES.get(name, ("gpt_oss", quantisers.mxfp4))
    weights = Weights(quantise(tiny.copy(tiny.shared(model_type, intermediate_size=32), tmp_path / "model")))
    layer, device, keep = weights.layout.moe_layers[-1], compute().device, [6, 1, 2, 7, 4]
    expected = weights.experts(layer)
    with reading_in_parallel(), accelerator.counting() as counts:
        found = weights.experts(layer, device=device)
    assert_close(found, expected, rtol=0, atol=0, check_device=False)
    assert counts["bytes_in"] < 0.5 * sum(tensor.nbytes for tensor in expected.values()) and not counts["bytes_out"]
    # In pieces that do not divide the experts, as a large model's are.
    with patch.multiple(weights_module, TRANSFER_BYTES=1600, DECODED_WEIGHTS=1024):
        some = weights.experts(layer, keep, device)
    assert_close(some, {role: tensor[keep] for role, tensor in expected.items()}, rtol=0, atol=0, check_device=False)


@with_accelerator
def test_merged_experts_of_an_fp8_original_are_the_hosts(tmp_path):
    weights = Weights(quantisers.block_fp8(tiny.synthetic("qwen3_moe", tmp_path / "model", num_hidden_layers=1)))
    merge = LayerPlan(keep=[0, 2, 5], groups=[[0, 1, 7], [2], [3, 4, 5, 6]], weights=[[0.5, 0.3, 0.2], [1], [0.25] * 4])
    orders = torch.rand(8, 16, generator=torch.Generator().manual_seed(0)).argsort().int()
    planned = PlannedExperts(weights, Plan(experts=3, layers={0: merge}, aligned=True), {0: orders})
    slots = [planned.expert(0, slot) for slot in range(3)]
    expected = {role: torch.cat([slot[role] for slot in slots]) for role in slots[0]}
    assert_close(planned.layer(0, compute().device), expected, rtol=0, atol=0, check_device=False)


@with_accelerator
def test_a_refit_of_an_fp8_original_brings_no_decoded_weights_to_the_host(tmp_path):
    folder = quantisers.block_fp8(tiny.synthetic("qwen3_moe", tmp_path / "model", moe_intermediate_size=64))
    down_weights = 4 * 6 * 32 * 64  # of the six kept experts in each layer
    sent_back = counted(lambda: run_stage("refit", folder, tmp_path))["bytes_out"]
    assert down_weights <= sent_back < 1.1 * down_weights


@pytest.mark.slow
@with_accelerator
def test_a_refits_waits_do_not_grow_with_its_experts(tmp_path):
    def waits(experts):
        folder = tiny.shared("qwen3_moe", num_hidden_layers=1, num_experts=experts)
        counts = counted(lambda: run_stage("refit", folder, tmp_path))
        return counts["waits"] + counts["blocking"]

    assert waits(64) < waits(8) + 16  # it may take up to three more sweeps


@pytest.mark.slow
@gguf_models.needs_llama_cpp
def test_a_gguf_files_fidelity_is_the_cpus(tmp_path):
    project = Project(tmp_path, gguf_models.save("granite", tmp_path / "model"))
    project.config |= {"gguf_converter": gguf_models.CONVERTER or "null"}
    measure_gguf(project=project)


@with_accelerator
def measure_gguf(project):
    from winnow.quantise.llama_cpp.head import OutputHead

    logits, devices, kl = OutputHead.logits, set(), []

    def watched(self, states):
        devices.add(str((found := logits(self, states)).device))
        return found

    for device in ("cpu", DEVICE):
        devices.clear()
        with patch.object(OutputHead, "logits", watched):
            project.make(format="Q8_0", ratio=0, device=device)
        assert devices == {device}
        kl.append(float(project.summary()[1]["kl"]))
        for stored in project.results.glob("divergence/*"):
            stored.unlink()
    assert kl[1] == pytest.approx(kl[0], rel=0.01) and kl[0] > 0


@pytest.mark.slow
def test_the_main_job_gives_the_cpus_table_through_the_workflow(tmp_path):
    model = tiny.synthetic("qwen3_moe", tmp_path / "model", num_hidden_layers=2, moe_intermediate_size=32)
    tiny.tokenizer().save_pretrained(model)
    config = {"method": "reconstruct+refit", "format": "int4", "dataset": "a.jsonl:16", "dtype": "float32"}
    config |= {"benchmarks": "smoke", "limit": 2, "max_new_tokens": 6}
    projects = []
    for name in ("cpu", "accelerator"):
        (tmp_path / name).mkdir()
        projects.append(Project(tmp_path / name, model))
    on_cpu, on_device = projects
    on_cpu.make(device="cpu", **config)
    on_device.environment |= accelerator.environment(tmp_path / "accelerator")
    on_device.run(device=DEVICE, **config)
    for stage in ("observe_sources", "plan_variant", "refit", "quantise", "fidelity_reference", "fidelity", "generate"):
        assert f"Computing on {DEVICE}" in next((on_device.results / "logs" / stage).glob("*.log")).read_text(), stage
    expected, found = (project.summary()[1] for project in projects)
    assert float(found["kl"]) == pytest.approx(float(expected["kl"]), rel=0.02)
    assert all(found[name] == expected[name] for name in ("experts", "size_gb", "smoke", "checkpoint"))


def run_benchmark(tmp_path, script, *arguments):
    environment = os.environ | accelerator.environment(tmp_path) | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, BENCHMARKS / script, *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_check_of_a_device_passes_a_correct_one(tmp_path):
    printed = run_benchmark(tmp_path, "speed", "agreement")
    assert printed.startswith(accelerator.NAME) and "(device, host, disk)" in printed


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.02), (torch.bfloat16, 1.1)])
@with_accelerator
def test_the_check_of_a_device_fails_one_that_computes_wrongly(dtype, factor, tmp_path):
    from agreement import with_the_cpu
    from setting import Setting

    grouped = torch.nn.functional.grouped_mm

    def faulty(inputs, *others, **options):
        return grouped(inputs, *others, **options) * (factor if inputs.dtype == dtype else 1)

    with (
        patch("torch.nn.functional.grouped_mm", faulty),
        pytest.raises(SystemExit, match="observe is wrong"),
    ):
        list(with_the_cpu(Setting(compute().device, tmp_path, None, None)))


@pytest.mark.slow
def test_observation_has_no_loop_over_experts_and_no_wait(tmp_path):
    row = run_benchmark(tmp_path, "launches.py", "observe").splitlines()[-1].split("|")
    usual, by_experts, by_batch = ([int(count.replace(",", "")) for count in cell.split("/")] for cell in row[2:5])
    assert usual[0] > by_batch[0] > 0 and usual[2:] == [0, 0] and by_experts == [0] * 4


@pytest.mark.slow
@gguf_models.needs_llama_cpp
def test_a_gguf_file_that_is_rounded_there_loses_what_the_cpus_does(tmp_path):
    project = Project(tmp_path, gguf_models.save("granite", tmp_path / "model"))
    project.config |= {"gguf_converter": gguf_models.CONVERTER, "format": "Q3_K_M", "ratio": 0}
    # A few of the files' codes differ. The usual rows repeat five words, so one changed routing would sway their KL.
    letters = random.Random(0).choices(string.ascii_letters + string.digits + string.punctuation, k=64 * 48)
    rows = (json.dumps({"text": "".join(letters[first::48])}) for first in range(48))
    (tmp_path / "varied.jsonl").write_text("\n".join(rows))
    project.config["heldout"] = "varied.jsonl:32"
    round_gguf(project=project)


@with_accelerator
def round_gguf(project):
    from winnow.model.codecs.ggml.blocks import BlockCodec

    encode, devices, kl = BlockCodec.encode, set(), []

    def watched(self, codes, *scales):
        devices.add(str(codes.device))
        return encode(self, codes, *scales)

    for device in ("cpu", DEVICE):
        devices.clear()
        with patch.object(BlockCodec, "encode", watched):
            project.make(device=device)
        assert devices == {device}
        kl.append(float(project.summary()[1]["kl"]))
        shutil.rmtree(project.results)
    assert kl[1] == pytest.approx(kl[0], rel=0.1) and kl[0] > 0, kl
