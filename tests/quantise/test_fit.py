"""`format` and `fit_gb`, from the settings to the file that a runtime loads."""

import csv
import json
import os
import re
import shlex
import shutil

import pytest
import torch
import transformers
from test_input_rounding import served

from winnow.data.sampling.labels import Labels
from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.evaluate.servers.client import ServerOptions, serving
from winnow.model.architecture.layout import Layout
from winnow.model.hub import tensor_map
from winnow.quantise.containers.base import FormatSizes
from winnow.run.export.checkpoint import export
from winnow.run.forecast import run_warnings
from winnow.run.resolve import variants

import gguf_models
import published_formats
import tiny
from gguf_models import needs_llama_cpp, predicted_sizes
from project import Project, planned_jobs


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    widths = {"hidden_size": 64, "moe_intermediate_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    return tiny.save("qwen3", tmp_path_factory.mktemp("fit") / "model", "bfloat16", **widths, mlp_only_layers=[])


@pytest.fixture
def project(tmp_path, model):
    project = Project(tmp_path, model)
    project.config |= {"dtype": "float32"}
    return project


def described(pipeline):
    return [(variant.method, variant.experts, variant.format) for variant in pipeline.run.variants]


def sizes(project, **config):
    """Return every predicted size in GB, by experts and format."""
    built = project.pipeline(ratio=",".join(str(removed / 8) for removed in range(7)), **config).run.variants
    return {(variant.experts, variant.format): variant.predicted_bytes / 1e9 for variant in built}


def decoded(folder):
    options = transformers.CompressedTensorsConfig(dequantize=True)
    return torch.nn.Module.float(tiny.load(folder, quantization_config=options))


def decoded_nvfp4(folder):
    """Return the stock model, once its experts are divided by the global scales that it ignores."""
    model, stored = decoded(folder), tiny.stored_tensors(folder)
    for index, (_, experts) in tiny.moe_blocks(model).items():
        for stack, leaf in ((experts.gate_up_proj, "gate_proj"), (experts.down_proj, "down_proj")):
            for expert, matrix in enumerate(stack):
                matrix /= stored[f"model.layers.{index}.mlp.experts.{expert}.{leaf}.weight_global_scale"]
    return model


def test_stock_transformers_gives_the_reported_kl_for_each_format(project):
    config = {"format": "FP8,int4,nvfp4", "ratio": "0,0.25", "method": "reap+refit"}
    jobs = project.make(**config)
    assert [jobs.count(name) for name in ("observe_sources", "refit", "write_checkpoint", "quantise")] == [1, 1, 0, 6]
    (heldout,) = project.results.glob("heldout/*")
    tokens, is_answer = Tokens.load(heldout), Labels.load(heldout).kinds > 0
    is_real = tokens.attention_mask.bool()
    log_p = tiny.load(project.config["model"])(**vars(tokens)).logits[is_real].log_softmax(-1)
    rows = project.summary()[1:]
    assert [(row["method"], row["format"]) for row in rows] == [
        (method, format) for method in ("none", "reap+refit") for format in ("fp8", "int4", "nvfp4")
    ]
    for row, variant in zip(rows, project.pipeline(**config).run.variants, strict=True):
        folder = project.results / row["checkpoint"]
        if row["format"] == "fp8":
            logits = served(folder)(tokens)
        else:
            logits = (decoded if row["format"] == "int4" else decoded_nvfp4)(folder)(**vars(tokens)).logits[is_real]
        kl = (log_p.exp() * (log_p - logits.log_softmax(-1))).sum(-1)[is_answer].mean()
        assert float(row["answer_kl"]) == pytest.approx(float(kl), rel=0.02)
        written = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        assert 1e9 * float(row["size_gb"]) == pytest.approx(written) == pytest.approx(variant.predicted_bytes, rel=0.02)
        record = json.loads((folder / "winnow.json").read_text())
        assert (record["settings"]["format"], len(record["plan"]["layers"]["0"]["keep"])) == (
            row["format"],
            variant.experts,
        )
    assert project.make(**config | {"format": "source,int4"}) == ["write_checkpoint", "fidelity", "report"]


def test_an_expert_count_that_four_does_not_divide_is_warned_of_in_a_quantised_model_too(project):
    built = project.pipeline(format="fp8", ratio=0.25)
    assert any("multiple_of=4" in text for text in run_warnings(built.jobs(), built.hardware()))


@pytest.mark.slow
def test_a_budget_between_int4_and_fp8_is_used(project):
    known = sizes(project, format="int4,fp8")
    budget = 0.2 * known[8, "int4"] + 0.8 * known[8, "fp8"]
    project.make(format="int4", ratio=0)
    plain = project.summary()[1]
    assert "sensitivity" in project.make(fit_gb=budget, ratio=0)
    mixed = project.summary()[1]
    assert mixed["format"] == "mixed" and 1.2 * float(plain["size_gb"]) < float(mixed["size_gb"]) <= budget
    assert float(mixed["kl"]) < 0.5 * float(plain["kl"])
    recorded = json.loads((project.results / mixed["checkpoint"] / "winnow.json").read_text())["settings"]
    (again,) = project.pipeline(**{key: recorded[key] for key in ("format", "ratio", "fit_gb")}).checkpoints.values()
    assert again.location == project.results / mixed["checkpoint"]


def test_each_format_loses_the_fewest_experts_that_fit_and_one_candidate_loses_none(project):
    known = sizes(project, format="source,fp8,int4,nvfp4")
    budget = known[6, "fp8"] * 1.001
    del project.config["method"]
    assert known[7, "fp8"] > budget > known[8, "nvfp4"] > known[8, "int4"] and known[4, "source"] > budget
    assert described(project.pipeline(fit_gb=budget)) == [("none", 8, "mixed"), ("reconstruct+refit", 6, "fp8")]
    assert described(project.pipeline(fit_gb=budget, format="int4,nvfp4")) == [("none", 8, "nvfp4")]
    assert described(project.pipeline(fit_gb=1.1 * known[8, "fp8"]))[0] == ("none", 8, "fp8")
    within = project.pipeline(fit_gb=budget, format="fp8", ratio="0.125,0.5,0.625", method="reap,frequency")
    assert described(within) == [("reap", 4, "fp8"), ("frequency", 4, "fp8")]
    assert described(project.pipeline(fit_gb=budget, format="fp8", multiple_of=4, dataset="a.jsonl:1")) == [
        ("reconstruct", 4, "fp8")
    ]


@pytest.mark.parametrize(
    ("bits", "expected"),
    [(2.9, [(8, "IQ2_M"), (7, "IQ3_XS"), (6, "IQ3_S"), (5, "Q3_K_M")]), (4.9, [(8, "Q4_K_M"), (4, "Q8_0")])],
)
def test_few_bits_get_a_spread_of_candidates_and_many_bits_one_rival(project, monkeypatch, bits, expected):
    per_bit = project.pipeline().run.model.layout.parameters / 8
    widths = {"Q8_0": 8.5, "Q4_K_M": 4.8, "Q3_K_M": 3.9, "IQ3_S": 3.5, "IQ3_XS": 3.3, "IQ3_XXS": 3.1, "IQ2_M": 2.7}
    known = {
        name: FormatSizes(size_bytes={n: int(width * per_bit * n / 8) for n in range(2, 9)}, runtimes=["llama.cpp"])
        for name, width in widths.items()
    }
    monkeypatch.setattr(variants, "predict_sizes", lambda *_: known)
    found = described(project.pipeline(fit_gb=bits * per_bit / 1e9, runtime="llama.cpp", quantiser="llama.cpp"))
    assert [candidate[1:] for candidate in found] == expected


@pytest.mark.parametrize(
    ("bits", "config", "experts"),
    [
        (3.6, {}, [8]),
        (3.0, {}, [8, 7]),
        (2.7, {}, [8, 7]),
        (2.2, {}, [6]),
        (1.2, {}, [3]),
        (2.2, {"ratio": "0,0.25,0.75"}, [6, 2]),
        (20, {}, [8]),
    ],
)
def test_auto_builds_every_expert_and_the_count_that_should_lose_least(project, monkeypatch, bits, config, experts):
    per_bit = project.pipeline().run.model.layout.parameters / 8
    monkeypatch.setattr(Layout, "parameters_with", lambda _, count: per_bit * count)  # as if all were experts
    least, most = ({n: int(width * per_bit * n / 8) for n in range(2, 9)} for width in (2.625, 8.5))
    known = {"auto": FormatSizes(size_bytes=least, most_bytes=most, runtimes=["llama.cpp"])}
    monkeypatch.setattr(variants, "predict_sizes", lambda *_: known)
    del project.config["method"]
    found = project.pipeline(fit_gb=bits * per_bit / 1e9, runtime="llama.cpp", **config).run.variants
    assert [variant.experts for variant in found] == experts
    assert [variant.predicted_bytes for variant in found] == pytest.approx(
        [min(bits * per_bit, most[n]) for n in experts], abs=1
    )


def test_auto_is_what_a_budget_gives_unasked_in_vllm_too(project):
    budget = 0.4 * project.pipeline().run.model.layout.size_bytes / 1e9
    unasked = described(project.pipeline(fit_gb=budget))
    assert unasked and described(project.pipeline(fit_gb=budget, format="Auto")) == unasked


def test_a_budget_that_nothing_meets_is_refused_with_one_that_works(project):
    with pytest.raises(WinnowError, match=r"fit_gb=1e-06: the smallest .* with 2 of 8 experts in int4") as refusal:
        project.pipeline(fit_gb=1e-6)
    assert described(project.pipeline(fit_gb=re.search(r"is (\S+) GB", str(refusal.value))[1]))[0][1:] == (2, "int4")
    assert not list(project.results.glob("tokens/*"))


def test_an_original_that_fits_is_recommended(project):
    assert "observe_sources" not in project.make(fit_gb=1)
    assert [(row["method"], row["recommended"]) for row in project.summary()] == [("baseline", "True")]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"format": "int5"}, "`int5` is not a format. Choose source, fp8"),
        ({"ratio": 0}, "name a `format`"),
        ({"fit_gb": 1, "fidelity": False}, "chooses by answer KL"),
        ({"runtime": "llama.cpp", "format": "int4"}, "can't load this model in format=int4"),
        ({"runtime": "llama.cpp"}, "Set fit_gb or `format` too"),
        ({"fit_gb": 1, "runtime": "llama.cpp", "format": "int4"}, "can't load this model in format=int4"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, config, cause):
    with pytest.raises(WinnowError, match=cause):
        project.pipeline(**config)


@pytest.mark.slow
def test_a_budget_ends_with_one_recommended_file_and_its_command(project):
    budget = sizes(project, format="fp8")[6, "fp8"] * 1.02
    listed = project.run("--dry-run", fit_gb=budget)
    assert planned_jobs(listed)["quantise"] == 2 and "per 1,000 tokens" in listed and "all 8 experts, " in listed
    printed = project.run(fit_gb=budget)
    rows = project.summary()[1:]
    (best,) = (row for row in rows if row["recommended"] == "True")
    assert best == min(rows, key=lambda row: float(row["answer_kl"])) and all(
        float(row["size_gb"]) <= budget for row in rows
    )
    assert f"vllm serve results/{best['checkpoint']}" in printed
    assert ("removing no experts is best" in printed) == (best["method"] == "none")


def test_missing_tools_are_found_at_the_start(project):
    project.environment["PATH"] = os.pathsep.join(
        folder for folder in os.get_exec_path() if not shutil.which("llama-quantize", path=folder)
    )
    assert "conda install -c conda-forge llama.cpp" in project.run(
        succeeds=False, format="q4_k_m", gguf_converter=__file__
    )
    assert not list(project.results.glob("logs/*"))


@needs_llama_cpp
@pytest.mark.slow
def test_a_gguf_file_is_fitted_scored_and_served(tmp_path):
    project = Project(tmp_path, gguf_models.shared("granite"))
    tiny.write_harness_tasks(tmp_path / "tasks")
    project.config |= {"gguf_converter": gguf_models.CONVERTER, "dtype": "float32"}
    (whole,) = project.pipeline(format="Q4_K_M", ratio=0).run.variants
    project.config |= {"fit_gb": whole.predicted_bytes / 1e9, "runtime": "llama.cpp"}
    assert [format for *_, format in described(project.pipeline())] == ["auto"]
    assert [format for *_, format in described(project.pipeline(quantiser="llama.cpp"))] == ["Q4_K_M", "Q5_K_M"]

    project.config |= {
        "format": "q4_k_m,Q8_0",
        "method": "reap",
        "lm_eval_tasks": "sifting,sayings",
        "lm_eval_folder": "tasks",
    }
    printed = project.run(benchmarks="smoke", limit=3, max_new_tokens=4, allow_unsandboxed=True)
    original, *rows = project.summary()
    assert "No model is recommended" in printed and "The least damaged is" in printed
    for row in rows:
        (file,) = (project.results / row["checkpoint"]).glob("*.gguf")
        assert file.stat().st_size == round(1e9 * float(row["size_gb"])) <= whole.predicted_bytes
        assert 0 < float(row["answer_kl"]) < 1 and (row["prompt"], row["smoke"]) == (original["prompt"], "0.0")
        assert str(tmp_path).encode() not in file.read_bytes()
    with (project.results / "fidelity.csv").open() as table:
        assert len({row["tokens"] for row in csv.DictReader(table)}) == 1

    words = shlex.split(re.search(r"^    (llama-server .*)$", printed, re.MULTILINE)[1])
    copy = export(tmp_path / words[-1].rpartition("/")[0], tmp_path / "copy")
    shutil.rmtree(project.results)
    command = f"{shlex.join(words[:-1])} {{checkpoint}} --host 127.0.0.1 --port {{port}}"
    with serving(ServerOptions(command, 1, 120, False), next(copy.glob("*.gguf")), 0, tmp_path / "log") as server:
        ((_, reply),) = server.post_all("completions", [{"prompt": "sift", "max_tokens": 2, "temperature": 0}])
    assert (
        "text" in reply["choices"][0]
        and "llama-server --jinja --ctx-size 4096 --parallel 1 --model granite" in (copy / "README.md").read_text()
    )


@needs_llama_cpp
@pytest.mark.slow
def test_lm_evals_likelihoods_through_llama_server_are_the_originals(tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from winnow.evaluate.harness.gguf_model import ServedGguf
    from winnow.evaluate.servers.gguf_model import running_gguf

    folder = gguf_models.shared("granite")
    requests = [Instance("loglikelihood", {}, ("Row 1?", choice), 0) for choice in (" sift", " toss it")]
    stock = HFLM(tiny.load(folder), tokenizer=transformers.AutoTokenizer.from_pretrained(folder))
    with running_gguf(gguf_models.converted("granite"), 64, tmp_path / "log", 1) as served:
        found = ServedGguf(served, folder, 64, 64, False).loglikelihood(requests)
    assert [pair[0] for pair in found] == pytest.approx([pair[0] for pair in stock.loglikelihood(requests)], abs=0.05)


@needs_llama_cpp
@pytest.mark.slow
def test_an_int4_original_has_the_predicted_size_of_an_unquantised_one(tmp_path):
    def size(folder):
        return predicted_sizes(tensor_map(str(folder), None, False), [8], ["Q4_K_M"], gguf_models.CONVERTER, folder)[
            "Q4_K_M"
        ][8]

    unquantised = size(folder := gguf_models.save("mixtral", tmp_path / "model", "bfloat16"))
    published_formats.compressed_tensors(folder, weights=published_formats.INT4)
    assert size(folder) == pytest.approx(unquantised, rel=0.001)
