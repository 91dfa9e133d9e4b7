"""A GGUF file in `compare` is measured as Winnow's own are, and a run's files are published together."""

import csv
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from tenacity import retry, stop_after_attempt

from winnow.data.kinds import NO_CALL, Kind
from winnow.errors import WinnowError
from winnow.evaluate.fidelity import divergence
from winnow.evaluate.servers.gguf_model import running_gguf
from winnow.quantise.llama_cpp.convert import quantise
from winnow.report.fidelity import PLAIN_COLUMNS, Divergence
from winnow.report.repository import worth_publishing
from winnow.run.export import checkpoint as export_checkpoint
from winnow.run.export.repository import export_run

import gguf_models
import hub_stand_in
from gguf_models import CONVERTER, needs_llama_cpp
from project import Project

pytestmark = needs_llama_cpp


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, gguf_models.shared("granite"))
    project.config |= {"gguf_converter": CONVERTER}
    return project


def test_a_file_that_cannot_be_measured_or_compressed_is_refused_at_the_start(project):
    whole = gguf_models.converted("granite").read_bytes()
    (project.folder / "cut.gguf").write_bytes(whole[:-100])
    (project.folder / "part-00001-of-00002.gguf").write_bytes(whole)
    for config, message in [
        ({"compare": "cut.gguf"}, "compare=cut.gguf: cut.gguf is cut short"),
        ({"compare": "a.jsonl"}, "a.jsonl is cut short, or is no GGUF file"),
        ({"compare": "part-00001-of-00002.gguf"}, r"there is no \S+part-00002-of-00002.gguf"),
        ({"compare": "owner/name-GGUF"}, "as in owner/name-GGUF:Q4_K_M"),
        ({"model": "cut.gguf"}, "model=cut.gguf: Winnow needs a transformers checkpoint"),
        ({"model": "owner/name-GGUF:Q4_K_M"}, "can't start from a GGUF"),
    ]:
        with pytest.raises(WinnowError, match=message):
            project.pipeline(**config)


@pytest.mark.slow
def test_a_file_on_the_hub_that_is_cut_short_stops_the_run_before_the_model_is_read(project, tmp_path):
    (repository := tmp_path / "hub").mkdir()
    (repository / "tiny-F16.gguf").write_bytes(gguf_models.converted("granite").read_bytes()[:-100])
    with hub_stand_in.serve({"owner/tiny-GGUF": repository}) as (endpoint, _):
        project.environment |= hub_stand_in.online(endpoint)
        printed = project.run(succeeds=False, compare="owner/tiny-GGUF:F16")
    assert re.search(r"compare=owner/tiny-GGUF: tiny-F16.gguf is cut short", printed)
    assert not (project.results / "statistics").exists()


@pytest.mark.slow
def test_rivals_are_measured_like_winnows_files_and_a_run_is_published_whole(project, tmp_path, monkeypatch):
    project.config |= {"ratio": 0, "format": "Q8_0,F16", "context": "2k"}
    project.make()
    (ours,) = project.results.glob("checkpoints/*Q8_0*/*.gguf")
    (repository := tmp_path / "hub" / "Q8_0").mkdir(parents=True)
    subprocess.run(["llama-gguf-split", "--split-max-tensors", "9", ours, repository / "tiny-Q8_0"], check=True)
    (repository / "mmproj-Q8_0.gguf").touch()
    shutil.copy(gguf_models.converted("qwen3"), tmp_path / "other.gguf")
    scoring = {"benchmarks": "smoke", "limit": 1, "max_new_tokens": 4, "allow_unsandboxed": True, "baseline": False}
    with hub_stand_in.serve({"owner/tiny-GGUF": repository.parent}) as (endpoint, _):
        project.environment |= hub_stand_in.online(endpoint)
        assert "give the end of one of: Q8_0/tiny-Q8_0." in project.run(succeeds=False, compare="owner/tiny-GGUF:Q4_0")
        project.run(compare=f"owner/tiny-GGUF:q8_0,{tmp_path / 'other.gguf'}", **scoring)
    _, own, _, split, other = project.summary()
    assert (
        float(split["answer_kl"]) == pytest.approx(float(own["answer_kl"]), rel=1e-3) and split["prompt"] == "prefill"
    )
    assert float(split["size_gb"]) == pytest.approx(float(own["size_gb"]), rel=1e-3) and split["smoke"] == "0.0"
    assert (other["answer_kl"], other["smoke"], other["prompt"]) == ("", "0.0", "chat")
    assert "its tokenizer is not the original's" in other["notes"]

    with ours.with_name("Modelfile").open("a") as edited:
        edited.write("PARAMETER temperature 0\n")
    monkeypatch.setattr(export_checkpoint, "_MOST_FILE_MEGABYTES", 1 + ours.stat().st_size // 10**6)
    copy, _ = export_run(project.results, tmp_path / "published")
    card = (copy / "README.md").read_text()
    assert (copy / ours.name).read_bytes() == ours.read_bytes() and len(list(copy.glob("*F16-0000?-of-*.gguf"))) > 1
    served = re.findall(r"^    llama-server .*--ctx-size 2048 .* (\S+)$", card, re.MULTILINE)
    assert len(served) == 2 and all((copy / name).is_file() for name in served)
    assert [path.name for path in copy.glob("*Modelfile")] == [f"{ours.stem}.Modelfile"]
    assert "PARAMETER num_ctx 2048\n" in (copy / f"{ours.stem}.Modelfile").read_text()
    assert all(
        words in card for words in ("12 of 12", "GB with 2,048 tokens", "owner/tiny-GGUF:q8_0", "[user]{prompt}")
    )
    assert not [path for path in copy.iterdir() if str(tmp_path).encode() in path.read_bytes()]
    assert json.loads((copy / f"{ours.stem}.winnow.json").read_text())["settings"]["format"] == "Q8_0"


@pytest.mark.slow
def test_a_ladder_is_published_with_an_importance_matrix_that_llama_quantize_takes(project, tmp_path):
    sizes = [variant.predicted_bytes / 1e9 for variant in project.pipeline(ratio=0, format="Q3_K_M,Q6_K").run.variants]
    assert project.make(fit_gb=sizes, runtime="llama.cpp", ratio=0).count("importance") == 1
    copy, _ = export_run(project.results, tmp_path / "published")
    assert len(list(copy.glob("*GB.gguf"))) == 2 and "`imatrix.gguf` is" in (copy / "README.md").read_text()
    quantise(gguf_models.converted("granite"), copy / "imatrix.gguf", "IQ2_XXS", tmp_path / "more.gguf", 1)  # needs one
    assert not project.pipeline(fit_gb=sizes[0], runtime="llama.cpp", ratio=0).jobs("importance")


def test_a_file_that_one_of_its_size_does_better_than_is_not_published():
    sizes_and_kls = {"a": (8.0, 0.3), "b": (8.01, 0.2), "c": (12.0, 0.1), "d": (16.0, 0.15)}
    rows = [{"checkpoint": name, "size_gb": size, "answer_kl": kl} for name, (size, kl) in sizes_and_kls.items()]
    assert [row["checkpoint"] for row in worth_publishing([{"checkpoint": None}, *rows], [])] == ["b", "c"]
    assert [row["checkpoint"] for row in worth_publishing(rows, ["a"])] == ["a", "b", "c"]
    with_other_text = [rows[0] | {"off_calibration_kl": 0.35}, rows[1] | {"off_calibration_kl": 1.2}]
    assert worth_publishing(with_other_text, []) == with_other_text


@pytest.mark.slow
def test_a_plain_text_gets_llama_perplexitys_figures_in_the_tables_and_the_card(project, tmp_path):
    (project.folder / "plain.txt").write_text("".join(f"{n} {'sift the grain ' * 8}\n" for n in range(20)))
    project.make(off_calibration="plain.txt:2", ratio=0, format="Q4_0", quantiser="llama.cpp")
    with (project.results / "fidelity.csv").open() as table:
        chat, plain = csv.DictReader(table)
    assert (chat["source"], chat["plain_kl"], plain["source"]) == ("a.jsonl", "", "plain.txt")
    cells = r" +\| ".join(["plain.txt", *(f"{float(plain[name]):.3f}" for name in PLAIN_COLUMNS)])
    copy, _ = export_run(project.results, tmp_path / "published")
    assert all(re.search(cells, path.read_text()) for path in (project.results / "summary.md", copy / "README.md"))
    assert 'id="plain-text"' in (project.results / "report.html").read_text()


@pytest.mark.slow
def test_the_figures_of_a_plain_text_are_llama_perplexitys(tmp_path):
    original, smaller, length, chunks = gguf_models.converted("granite"), tmp_path / "smaller.gguf", 256, 8
    quantise(original, None, "Q2_K", smaller, 1)
    text = "".join(np.random.default_rng(0).choice(list("abcdefghijklmnop"), length * chunks + 9))
    (tmp_path / "text").write_text(text)
    common = [
        "llama-perplexity",
        "-c",
        str(length),
        "-b",
        str(length),
        "-t",
        "1",
        "--kl-divergence-base",
        tmp_path / "base",
    ]
    subprocess.run([*common, "-m", original, "-f", tmp_path / "text"], check=True, capture_output=True)

    @retry(stop=stop_after_attempt(9), reraise=True)  # on a busy host it can end before its log is written
    def their_figures():
        printed = subprocess.run([*common, "-m", smaller, "--kl-divergence"], capture_output=True, text=True).stdout
        return [
            float(re.search(rf"{name}: +([\d.]+)", printed)[1]) for name in ("Mean +KLD", "99.9% +KLD", "Same top p")
        ]

    sequences = np.array(gguf_models.llama_tokenize(original, text)[: length * chunks]).reshape(chunks, length)
    if sequences[0, 0] == 0:  # it begins each chunk with BOS
        sequences[:, 0] = 0
    logits = []
    for path in (original, smaller):
        with running_gguf(path, length, tmp_path / "log", 1) as model:
            logits.append([model.logits(model.sequence_states(ids.tolist())) for ids in sequences])
    found = [divergence(*pair) for pair in zip(*logits, strict=True)]
    kl, agrees = (
        np.concatenate([part["kl"] for part in found]),
        np.concatenate([p["top"] == p["original_top"] for p in found]),
    )
    labels = (np.full(len(kl), label) for label in (Kind.ANSWER_TEXT, 0, NO_CALL, 0))
    mean, tail, same = Divergence(kl, agrees, agrees, agrees, *labels).plain_cells([length] * chunks).values()
    assert [mean, tail, 100 * same] == pytest.approx(
        their_figures(), rel=0.03, abs=0.001
    )  # it stores logits in 16 bits


def test_gc_keeps_the_checkpoint_of_a_file_that_is_compared(project):
    (folder := project.results / "checkpoints" / "model-Q8_0-none-0.0-0123456789ab").mkdir(parents=True)
    shutil.copy(gguf_models.converted("granite"), folder / "a.gguf")
    assert "0123456789ab" in project.pipeline(compare=folder / "a.gguf").report.needs.keys
