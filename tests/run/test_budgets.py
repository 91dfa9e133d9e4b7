"""From the memory that a user names to a budget, and to a command that stays within it."""

import csv
import re
import shlex
from itertools import pairwise

import gguf
import psutil
import pytest

from winnow.errors import WinnowError
from winnow.evaluate.servers.client import ServerOptions, serving
from winnow.quantise.containers.base import Serving
from winnow.quantise.formats import GGUF, SOURCE
from winnow.quantise.llama_cpp.loading import context_bytes, file_context_bytes
from winnow.quantise.llama_cpp.outline import read_outline
from winnow.run.export.repository import export_run
from winnow.run.resolve import resolver
from winnow.run.resolve.default_data import default_data
from winnow.run.resolve.run import Devices

import gguf_models
import tiny
from gguf_models import CONVERTER, needs_llama_cpp
from project import Project


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"vram_gb": "24GiB", "context": "32K"}, {"vram_gb": 25.769803776, "context": 32768}),
        ({"vram_gb": "Auto", "context": "1e3"}, {"vram_gb": "auto", "context": 1000}),
        ({"ram_gb": 8, "runtime": "Ollama"}, {"runtime": "llama.cpp"}),
        ({"fit_gb": "8, 500MB"}, {"fit_gb": [8, 0.5]}),
        ({"fit_gb": [8, 8]}, {"fit_gb": 8}),
    ],
)
def test_sizes_are_read_as_people_write_them(config, expected):
    assert expected.items() <= tiny.settings(**config).model_dump().items()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"fit_gb": "7,5"}, r"for one size write 7.5, and for two write \[7,5\]"),
        ({"fit_gb": 8, "vram_gb": 9}, "fit_gb=8 and vram_gb=9 both set the size"),
        ({"ram_gb": 8}, "ram_gb=8: only llama.cpp"),
        ({"vram_gb": -1}, "vram_gb=-1: .*greater than 0"),
        ({"vram_gb": "inf"}, "vram_gb=inf: "),
        ({"vram_gb": 8, "fidelity": False}, "vram_gb=8 chooses by answer KL"),
        ({"context": "32 tokens"}, "context=32 tokens: "),
    ],
)
def test_what_names_no_budget_is_refused(config, message):
    with pytest.raises(WinnowError, match=message):
        tiny.settings(**config)


def test_auto_is_this_hosts_gpu_and_the_context_is_the_models_at_most(tmp_path, checkpoint, monkeypatch):
    project = Project(tmp_path, checkpoint("granite"))
    with pytest.raises(WinnowError, match="vram_gb=auto: this host has no GPU"):
        project.pipeline(vram_gb="auto", device="cpu")
    with pytest.raises(WinnowError, match="vram_gb=auto can't be used with device=cuda:1"):
        project.pipeline(vram_gb="auto", device="cuda:1")
    with pytest.raises(WinnowError, match=r"context=1048576: .* Set context=\d+ or less"):
        project.pipeline(vram_gb=24, context="1m")
    monkeypatch.setattr(resolver, "host_devices", lambda _: (Devices(memory_bytes=24 * 10**9), []))
    automatic, named = (project.pipeline(vram_gb=size, context=1024).run.budgets for size in ("auto", 24))
    assert automatic == named and 19 < min(named) < 20


@pytest.mark.parametrize(("vram_gb", "share"), [(16, "0.6"), (24, None), (80, None)])
def test_vllm_takes_no_more_of_a_larger_gpu_than_was_named(vram_gb, share, tmp_path, checkpoint, monkeypatch):
    monkeypatch.setattr(resolver, "host_devices", lambda _: (Devices(memory_bytes=24 * 10**9), []))
    run = Project(tmp_path, checkpoint("granite")).pipeline(vram_gb=vram_gb, context=1024).run
    commands = SOURCE.container.serving_commands(tmp_path, {"size_bytes": 1}, None, run.serving)
    assert dict(pairwise(shlex.split(commands["vllm"]))).get("--gpu-memory-utilization") == share


def test_the_quick_starts_few_rows_do_not_choose_among_candidates():
    model = {"model": "ibm-granite/granite-3.1-1b-a400m-instruct"}
    assert "heldout" in default_data(model | {"fit_gb": None})[0]
    assert not any("heldout" in default_data(model | {key: 1})[0] for key in ("fit_gb", "vram_gb", "ram_gb"))


@needs_llama_cpp
@pytest.mark.slow
def test_pins_that_would_cost_experts_are_refused_by_name(tmp_path):
    project = Project(tmp_path, gguf_models.shared("granite"))
    project.config |= {"gguf_converter": CONVERTER, "runtime": "llama.cpp", "fit_gb": 0.0028}
    project.config["tensor_types"] = "_exps=Q8_0"
    with pytest.raises(WinnowError, match=r"tensor_types=_exps=Q8_0: .* no longer hold every expert"):
        project.pipeline()
    with pytest.raises(WinnowError, match="or change `tensor_types`"):
        project.pipeline(fit_gb=0.0009)
    assert [variant.experts for variant in project.pipeline(ratio=0.5).run.variants] == [6]


def test_vllm_caches_only_the_latents_of_latent_attention(tmp_path):
    model = tiny.shared("deepseek_v3", kv_lora_rank=16, qk_rope_head_dim=8, max_position_embeddings=2**22)
    project, depth = Project(tmp_path, model), tiny.weights(model).layout.depth
    (short,), (long,) = (project.pipeline(vram_gb=24, context=size).run.budgets for size in ("2m", "4m"))
    assert short - long == pytest.approx(2**21 * depth * (16 + 8) * 2 / 1e9, abs=0.001)


def test_each_budget_of_a_list_gets_its_own_recommendation(tmp_path, checkpoint):
    project = Project(tmp_path, checkpoint("granite"))
    size = project.pipeline().run.model.layout.size_bytes / 1e9
    jobs = project.make(fit_gb=[0.8 * size, 0.95 * size, 2 * size], runtime="transformers", context=512)
    assert (jobs.count("observe_sources"), jobs.count("write_checkpoint")) == (1, 2)
    original, smaller, larger = project.summary()
    assert float(smaller["size_gb"]) <= 0.8 * size < float(larger["size_gb"]) and original["recommended"] == "True"
    with (project.results / "fidelity.csv").open() as table:
        assert {row["size_gb"] for row in csv.DictReader(table)} == {smaller["size_gb"], larger["size_gb"]}
    headlines = re.findall(r"^For (\S+) GB\. (.*)", (project.results / "summary.md").read_text(), re.MULTILINE)
    assert [float(budget) for budget, _ in headlines] == pytest.approx([0.8 * size, 0.95 * size, 2 * size], rel=1e-4)
    for (_, headline), row in zip(headlines, (smaller, larger), strict=False):
        assert f"{row['experts']} of 8 experts" in headline
        assert "--max-model-len 512\n" in (project.results / row["checkpoint"] / "README.md").read_text()


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("family", ["granite", "gemma4", "deepseek", "qwen3.5"])
def test_the_caches_and_buffers_are_those_that_llama_server_allocates(family, tmp_path):
    folder, path = gguf_models.shared(family), gguf_models.converted(family)
    (predicted,) = context_bytes(read_outline(tiny.weights(folder).map, CONVERTER, folder), [4096])
    record = {"quantisation": {"file": path.name}}
    (command,) = GGUF.serving_commands(path.parent, record, None, Serving(gpu_room=0, limits_host=True)).values()
    command = f"{command.rpartition(' ')[0]} {{checkpoint}} --host 127.0.0.1 --port {{port}} --fit off -lv 4"
    with serving(ServerOptions(command, 1, 120, False), path, 0, tmp_path / "log"):
        pass
    sizes = re.findall(r"CPU +(?:KV|RS|compute) buffer size = +([\d.]+) MiB", (tmp_path / "log").read_text())
    allocated = 2**20 * sum(map(float, sizes))
    assert len(sizes) >= 2 and 0 <= predicted - allocated < 2**22
    assert file_context_bytes(path, 4096) == pytest.approx(predicted, abs=2**20)


@needs_llama_cpp
@pytest.mark.slow
def test_a_refusal_names_what_would_do_and_the_command_stays_within_that(tmp_path):
    project = Project(tmp_path, gguf_models.shared("granite"))
    project.config |= {"gguf_converter": CONVERTER, "runtime": "llama.cpp", "context": "4k", "ratio": 0}
    with pytest.raises(WinnowError, match=r"ram_gb=0.01: no model fits with a context of 4,096 tokens") as refusal:
        project.pipeline(ram_gb=0.01)
    enough = 0.01 + float(re.search(r"Add (\S+) GB to ram_gb\.", str(refusal.value))[1])
    with pytest.raises(WinnowError, match=r"or set context=(\d+)") as refusal:
        project.pipeline(ram_gb=enough - 0.011)
    assert project.pipeline(ram_gb=enough - 0.011, context=re.search(r"context=(\d+)", str(refusal.value))[1])

    project.make(ram_gb=enough)
    command = re.search(r"^    (llama-server .*) \S+$", (project.results / "summary.md").read_text(), re.MULTILINE)[1]
    (path,) = project.results.glob("checkpoints/*/*.gguf")
    assert f"    {command} {path.name}\n" in path.with_name("README.md").read_text()
    published, _ = export_run(project.results, tmp_path / "published")
    assert f"    {command} {path.name}\n" in (published / "README.md").read_text()
    options = ServerOptions(f"{command} {{checkpoint}} --host 127.0.0.1 --port {{port}}", 1, 120, False)
    with serving(options, path, 0, tmp_path / "log") as server:
        server.post("completion", {"prompt": [5] * 4000, "n_predict": 2, "grammar": 'root ::= "a"'})
        (process,) = (child for child in psutil.Process().children(True) if str(path) in child.cmdline())
        assert process.memory_info().rss <= 1e9 * enough


@needs_llama_cpp
@pytest.mark.parametrize(("lacking_layers", "moved"), [(0, None), (0.5, "1"), (1, "1"), (1.01, "2")])
def test_the_fewest_layers_experts_leave_the_gpu(lacking_layers, moved):
    path = gguf_models.converted("granite")
    layer = sum(int(t.n_bytes) for t in gguf.GGUFReader(path).tensors if re.match(r"blk\.0\..*_exps", t.name))
    record = {"size_bytes": path.stat().st_size, "quantisation": {"file": path.name}}
    placed = GGUF.placed(Serving(gpu_room=record["size_bytes"] - lacking_layers * layer), path.parent, record)
    words = shlex.split(GGUF.serving_commands(path.parent, record, None, placed)["llama.cpp"])
    assert dict(pairwise(words)).get("--n-cpu-moe") == moved
