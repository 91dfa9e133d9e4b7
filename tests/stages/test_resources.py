"""What models of real sizes need: the requests to a scheduler, the forecast, and the early warnings."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from snakemake.iocontainers import Namedlist
from snakemake.resources import Resources
from snakemake_executor_plugin_slurm.utils import set_gres_string
from snakemake_executor_plugin_slurm.validation import validate_slurm_extra

from winnow.model.checkpoint.weights import Weights
from winnow.model.resolved import Original
from winnow.run.forecast import jobs_at_once, needs_table, run_warnings
from winnow.run.pipeline import Pipeline, stored_artifacts
from winnow.run.resolve.resolver import resolve
from winnow.run.resolve.run import Devices
from winnow.run.workflow.rules import stage_rules
from winnow.stages.base.job import Job
from winnow.store.files import write_record, write_text
from winnow.store.garbage import record_needs, recorded_runs, unneeded

import real_configs
import tiny
from real_configs import QWEN

GB = 10**9
LARGE = QWEN.model_copy(update={"size_bytes": 220 * GB, "parameters": 110 * GB, "expert_bytes": 1.6 * GB})


@pytest.fixture
def pipeline(tmp_path, tmp_path_factory, monkeypatch):
    """Return a function that gives the pipeline of a layout, on a host with that many 80 GB GPUs."""
    monkeypatch.chdir(tmp_path_factory.mktemp("project"))
    write_text(Path("model/config.json"), "{}")

    def build(layout, gpus=0, **config):
        usual = {"dataset": "python-stdlib:1024", "benchmarks": "smoke", "decontaminate": [], "results": str(tmp_path)}
        settings = tiny.settings(**usual | config)
        digests = dict.fromkeys(("weights", "tokenizer", "generation", "companions"), "digest")
        model = Original(name="model", commit=None, trust_remote_code=False, file_bytes=None, layout=layout, **digests)
        devices = Devices(variable="CUDA_VISIBLE_DEVICES", ids=list("01234567"[:gpus]), memory_bytes=80 * GB)
        return Pipeline(settings, resolve(settings, model).model_copy(update={"devices": devices}))

    return build


def rules(pipeline, on_cluster, profile=("gpu_model=h100",)):
    defaults = SimpleNamespace(default_resources=Resources.parse(profile, allow_expressions=True))
    workflow = SimpleNamespace(non_local_exec=on_cluster, remote_exec=False, resource_settings=defaults, cores=64)
    return stage_rules(pipeline, workflow)


@pytest.fixture
def request_of(pipeline):
    """Return a function that gives what a stage's first job requests of a cluster."""

    def request(stage, attempt=1, layout=LARGE, profile=("gpu_model=h100",), **config):
        built = pipeline(layout, **config)
        wildcards = SimpleNamespace(key=built.jobs(stage)[0].key)
        return {
            name: value(wildcards, attempt) if name in ("mem_mb", "runtime") else value(wildcards)
            for name, value in rules(built, True, profile)[stage].resources.items()
        }

    return request


def test_only_stages_that_use_a_gpu_request_one_or_its_type(request_of):
    def gpus(stage, **config):
        return tuple(map(request_of(stage, **config).get, ("gpu", "gpu_model")))

    assert {gpus(stage) for stage in ("sample_calibration", "plan_variant", "write_checkpoint", "grade")} == {(0, "")}
    assert gpus("observe_sources") == gpus("refit", method="reap+refit") == (1, "h100")
    assert gpus("plan_variant", method="reconstruct") == (1, "h100")
    assert (gpus("generate"), gpus("generate", max_memory_gb=140)) == ((4, "h100"), (2, "h100"))
    assert (gpus("generate", gpus_per_job=8), gpus("observe_sources", gpus_per_job=8)) == ((8, "h100"), (1, "h100"))
    assert gpus("observe_sources", device="cpu") == (0, "")
    assert (request_of("generate")["cpus_per_task"], request_of("generate")["nodes"]) == (16, 1)
    assert gpus("observe_sources", shards=2) == (0, "")  # that job only joins them


def test_a_gpu_type_with_a_hyphen_passes_the_plugins_checks(request_of):
    def sbatch_options(stage):
        resources = request_of(stage, profile=["gpu_model=a100-80gb", "slurm_extra='--nice=5'"])
        job = SimpleNamespace(resources=Namedlist(fromdict=resources))
        validate_slurm_extra(job)
        return f"{set_gres_string(job)} {resources['slurm_extra']}".split()

    assert sbatch_options("generate") == ["--gpus=4", "--nice=5", "-G", "a100-80gb:4"]
    assert sbatch_options("grade") == ["--nice=5"]


def test_a_request_follows_the_model_and_the_tokens_and_a_retry_gets_more(request_of, checkpoint):
    streamed = {"max_memory_gb": 16, "dataset": "python-stdlib:4096"}
    first, second = (request_of("observe_sources", attempt, **streamed) for attempt in (1, 2))
    activations_mb = 4096 * 2048 * QWEN.width * 2 / 1e6
    assert activations_mb - 16_000 < first["mem_mb"] < activations_mb + 16_000
    assert second["mem_mb"] == pytest.approx(2 * first["mem_mb"], abs=2) and second["runtime"] > first["runtime"]
    assert request_of("observe_sources", max_host_memory_gb=8, **streamed)["mem_mb"] < 12_000
    assert request_of("observe_sources", layout=Weights(checkpoint("glm")).layout)["mem_mb"] < 4_000


def test_by_default_all_of_a_hosts_gpus_work(pipeline):
    built = pipeline(QWEN, gpus=8)
    stages = rules(built, on_cluster=False)
    for name in ("observe_shard", "generate_shard"):
        jobs = [job for job in built.jobs(name) if job.whole == built.jobs(name)[0].whole]
        assert [job.resources(built.hardware()).gpus for job in jobs] == [1] * 8
        assert stages[name].threads(SimpleNamespace(key=jobs[0].key)) == 64 // 8  # so all eight run at once
    large = pipeline(LARGE, gpus=8)
    assert [job.resources(large.hardware()).gpus for job in large.jobs("generate_shard")[:2]] == [4, 4]
    assert not pipeline(QWEN, gpus=1).jobs("observe_shard", "generate_shard")


def test_a_server_gets_a_number_of_gpus_that_divides_the_heads(pipeline):
    built = pipeline(LARGE, gpus=3, server_command="env {checkpoint} {port} {gpus}")
    assert built.jobs("generate")[0].gpus(built.hardware()) == 2


def warnings_of(pipeline):
    return "\n".join(run_warnings(pipeline.jobs(), pipeline.hardware()))


def test_a_server_that_may_fix_its_parallel_size_gets_every_gpu_and_memory_for_each(pipeline):
    built = pipeline(QWEN, gpus=4, server_command="env {checkpoint} {port} -tp 4")
    needs = built.jobs("generate")[0].resources(built.hardware())
    assert needs.gpus == 4 and needs.host_bytes >= 4 * 3 * GB and not built.jobs("generate_shard")


def test_a_chosen_number_of_gpus_that_vllm_refuses_is_warned_of(pipeline):
    command = "env {checkpoint} {port} {gpus}"
    assert "Set it to 4" in warnings_of(pipeline(QWEN, gpus=8, gpus_per_job=6, server_command=command))
    assert not warnings_of(pipeline(QWEN, gpus=8, gpus_per_job=4, server_command=command))


def test_a_model_too_large_for_a_pinned_device_is_warned_of(pipeline):
    assert "1 GPU(s) give 24 GB" in warnings_of(pipeline(QWEN, device="cuda:0", max_memory_gb=24))


def test_a_float32_that_earlier_scoring_chose_counts_in_the_warning(pipeline):
    built = pipeline(QWEN, gpus=1)
    assert not warnings_of(built)
    write_record(built.jobs("generate")[0].dtype_file, {"dtype": "float32"})
    assert re.search(r"The original can't be scored here: it needs 12\d GB in float32", warnings_of(built))


@pytest.mark.parametrize(("file_gb", "gpus"), [(None, 4), (31, 4), (8, 1)])
def test_a_compared_model_gets_every_gpu_unless_it_fits_one_even_decoded(pipeline, file_gb, gpus):
    usual = pipeline(QWEN, gpus=4)
    other = usual.run.model.model_copy(update={"weights": "other", "file_bytes": file_gb and file_gb * GB})
    built = Pipeline(usual.settings, usual.run.model_copy(update={"compared": {"other": other}}))
    job = built.jobs("generate")[-1]
    assert (job.subject.method, job.gpus(built.hardware()), job.shards()) == ("compare", gpus, [])


@pytest.mark.parametrize(("device_gb", "gpus"), [(80, 1), (40, 2)])
def test_jobs_that_decode_a_quantised_model_at_once_fit_the_hosts_memory(pipeline, device_gb, gpus):
    limits = {"max_memory_gb": device_gb, "max_host_memory_gb": 130}
    built = pipeline(QWEN.model_copy(update={"quantisation": "fp8"}), gpus=8, **limits)
    needs = built.jobs("generate")[0].shard_resources(built.hardware(), 1)
    assert needs.host_bytes < 3 * GB and needs.gpus == gpus  # it is decoded on the devices


def test_a_gguf_files_fidelity_requests_the_gpus_and_memory_that_hold_the_file(pipeline):
    built = pipeline(QWEN, gpus=8, max_memory_gb=24)
    job = built.jobs("fidelity")[0]
    variant = job.subject.variant.model_copy(update={"format": "Q8_0", "predicted_bytes": 32 * GB})
    of_file = replace(job, subject=job.subject.model_copy(update={"variant": variant})).resources(built.hardware())
    assert of_file.gpus == 2 and of_file.host_bytes > 32 * GB and job.resources(built.hardware()).gpus == 1


def test_scoring_a_gguf_file_on_a_cpu_requests_memory_for_that_file_and_not_the_whole_host(pipeline):
    built = pipeline(QWEN, device="cpu", max_memory_gb=500)
    job = built.jobs("generate")[-1]
    variant = job.subject.variant.model_copy(update={"format": "Q2_K", "predicted_bytes": 11 * GB})
    of_file = replace(job, subject=job.subject.model_copy(update={"variant": variant}))
    assert 11 * GB < of_file.shard_resources(built.hardware(), 1).host_bytes < 22 * GB


def test_shards_share_the_hosts_memory_and_spill_the_rest(pipeline):
    limits = {"max_memory_gb": 16, "max_host_memory_gb": 32, "dataset": "python-stdlib:24576"}
    built = pipeline(QWEN, gpus=4, **limits)
    row = next(
        line for line in needs_table(built.jobs(), built.hardware()).splitlines() if line.startswith("observe_shard")
    )
    host_gb, disk_gb = map(float, row.split()[3:5])
    assert host_gb <= 32 and disk_gb > 24576 * 2048 * QWEN.width * 2 / GB - 32 - 4 * 16
    shard = built.jobs("observe_shard")[0]
    job = Job(built.host, shard.name, shard.key, host_jobs=jobs_at_once(shard, built.jobs(), 1))
    assert job.compute(QWEN, "bfloat16").host_bytes == 8 * GB


@pytest.mark.parametrize("stage", ["observe", "generate"])
def test_work_saved_for_another_number_of_shards_is_warned_of_and_later_collected(pipeline, tmp_path, stage):
    built = pipeline(QWEN, gpus=4)
    shard = built.jobs(f"{stage}_shard")[0]
    write_record(tmp_path / "progress" / f"{shard.name}-{shard.key}" / "progress.json", {})
    assert not warnings_of(pipeline(QWEN, gpus=4)) and not warnings_of(pipeline(QWEN, gpus=2, shards=4))
    assert all("set shards=4" in warnings_of(pipeline(QWEN, gpus=gpus)) for gpus in (1, 2))
    record_needs(tmp_path, built.report.needs)
    stored, runs = stored_artifacts(tmp_path), recorded_runs(tmp_path, {})
    assert unneeded(stored, runs, None)[0] == []
    write_record(shard.whole.path, {})
    assert [path.name for path in unneeded(stored, runs, None)[0]] == [f"{shard.name}-{shard.key}"]


@pytest.mark.parametrize(("config", "is_warned"), [({"ratio": 0.3}, True), ({"ratio": 0.3, "multiple_of": 4}, False)])
def test_an_expert_count_that_four_does_not_divide_is_warned_of(pipeline, config, is_warned):
    built = pipeline(QWEN, gpus=1, **config)
    assert any("multiple_of=4" in text for text in run_warnings(built.jobs(), built.hardware())) == is_warned


# In billions, from the models' names and cards. A config that is missing here must be added.
PARAMETERS = {
    **{"MiniMax-M2.7": 229, "Qwen3-235B-A22B": 235, "Qwen3-235B-A22B-NVFP4": 235, "Qwen3-30B-A3B": 30.5},
    **{"Qwen3-30B-A3B-FP8": 30.5, "Qwen3-Next-80B-A3B-Instruct": 80, "Qwen3.6-35B-A3B": 35, "DeepSeek-V3": 671},
    **{"DeepSeek-V3.2": 671, "gemma-4-26B-A4B": 26, "Kimi-K2-Thinking": 1000},
    **{"Kimi-K2.6": 1000, "NVIDIA-Nemotron-3-Super-120B-A12B-FP8": 120, "gpt-oss-20b": 21, "GLM-4.7": 355},
    **{"GLM-5.2-FP8": 744, "Qwen3.5-35B-A3B-GPTQ-Int4": 35, "Qwen3.6-35B-A3B-NVFP4": 35, "DeepSeek-V4-Flash": 284},
}
QUICK = {"gpt-oss-20b", "gemma-4-26B-A4B"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
        for name in sorted({*real_configs.NAMES, *PARAMETERS})
    ],
)
def test_a_real_model_gets_its_needs_and_is_warned_at_once_if_it_cannot_be_scored(pipeline, name):
    layout = real_configs.layout(name)
    assert layout.parameters == pytest.approx(PARAMETERS[name] * GB, rel=0.05)
    built = pipeline(layout, gpus=1, ratio=0.5, max_host_memory_gb=256)
    lines = needs_table(built.jobs(), built.hardware()).splitlines()[3:]
    rows = {stage: [float(cell.replace(",", "")) for cell in cells] for stage, *cells in map(str.split, lines)}
    assert {"observe_sources", "write_checkpoint", "generate", "fidelity"} <= rows.keys()
    gpus, device_gb, host_gb, _, _ = rows["observe_sources"]
    assert gpus == 1 and 0 < device_gb <= 80 and 0 < host_gb <= 256
    assert 0.5 < rows["write_checkpoint"][-1] * GB / layout.size_bytes < 0.65
    weights_gb = 2 * layout.parameters / GB
    assert rows["generate"][1] >= 0.99 * weights_gb
    warnings = "\n".join(run_warnings(built.jobs(), built.hardware()))
    assert bool(re.search(r"The original can't be scored.*baseline=false", warnings)) == (weights_gb > 80)


@pytest.mark.parametrize(("gpus", "on_cluster"), [(0, True), (8, False)])
def test_generating_calibration_text_gets_the_gpus_that_scoring_the_original_does(pipeline, gpus, on_cluster):
    built = pipeline(LARGE, gpus, dataset="self-generated:8")
    writing, scoring = built.jobs("generate_rows")[0], built.jobs("generate")[0]
    hardware = built.hardware(on_cluster)
    assert writing.resources(hardware).gpus == scoring.gpus(hardware) == 4
