"""What a large model would ask of a cluster."""

from types import SimpleNamespace

import pytest
from snakemake.resources import Resources

from winnow.pipeline.artifacts import Artifacts
from winnow.pipeline.resources import JobRequests
from winnow.resolve.resolver import resolve

import tiny


@pytest.fixture
def asked(checkpoint, tmp_path):
    def ask(stage, attempt=1, **config):
        settings = tiny.settings(
            model=str(checkpoint("glm")), dataset="python-stdlib:512", results=str(tmp_path), **config
        )
        run = resolve(settings)
        layout = run.model.layout.model_copy(
            update={"size_bytes": 220 * 10**9, "parameters": 110 * 10**9, "moe_layers": range(45)}
        )
        artifacts = Artifacts(run.model_copy(update={"model": run.model.model_copy(update={"layout": layout})}))
        defaults = SimpleNamespace(default_resources=Resources.from_mapping({"gpu_model": "h100"}))
        requests = JobRequests(artifacts, SimpleNamespace(non_local_exec=True, resource_settings=defaults))
        key = SimpleNamespace(
            key=artifacts.evaluations[0].answers if stage == "generate" else artifacts.variants[0].plan
        )
        return {
            name: own(key, attempt) if name in ("mem_mb", "runtime") else own(key)
            for name, own in requests.of(stage).items()
        }

    return ask


def test_only_stages_that_use_a_gpu_ask_for_one_or_its_type(asked):
    def gpus(stage, **config):
        return tuple(map(asked(stage, **config).get, ("gpu", "gpu_model")))

    assert {gpus(stage) for stage in ("sample", "plan", "write", "grade")} == {(0, "")}
    assert gpus("observe") == gpus("refit") == gpus("plan", method="reconstruct") == (1, "h100")
    assert (gpus("generate"), gpus("generate", max_memory_gb=140)) == ((4, "h100"), (2, "h100"))
    assert (gpus("observe", gpus_per_job=2), gpus("observe", device="cpu")) == ((2, "h100"), (0, ""))
    assert asked("generate")["cpus_per_task"] == 16
    assert gpus("observe", shards=2) == (0, "")  # that job only joins them


def test_a_layer_at_a_time_needs_little_memory_and_a_retry_gets_more(asked):
    first, second = asked("observe"), asked("observe", attempt=2)
    assert 10_000 < first["mem_mb"] < 50_000
    assert second["mem_mb"] == pytest.approx(2 * first["mem_mb"], abs=2) and second["runtime"] > first["runtime"]
