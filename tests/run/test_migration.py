"""What each release stored opens whole."""

import csv
import json
import os
import re
import shutil
from contextlib import chdir
from dataclasses import replace

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from winnow.cli import gc
from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.model.architecture.split import Split
from winnow.model.tensors.files import read_tensors, write_tensors
from winnow.prune.observe.store import read_probe, read_statistics
from winnow.run.migration import with_stored_keys
from winnow.stages import quantise
from winnow.store import checksums
from winnow.store.files import read_record, read_records, read_tensor_record

import gguf_models
import tiny
from gguf_models import needs_llama_cpp
from paths import STORED
from project import Project, planned_jobs

RELEASES = ("5fe4d2b/results", "0d40bce/results", "0d40bce-gguf/results")
READERS = {".json": read_record, ".jsonl": read_records, ".safetensors": read_tensor_record}
RUNS = json.loads((STORED / "0d40bce-gguf/configs.json").read_text())
STORES = (
    *("generated", "tokens", "heldout", "statistics", "plans", "refits", "importance", "checkpoints"),
    *("fidelity", "divergence", "answers", "grades"),
)


def stored_project(folder, release, run=None):
    """Return a project with the results that a release made, and with the model, rows and config that it had."""
    project = Project(folder, "model")
    shutil.copytree(STORED / "inputs", folder, dirs_exist_ok=True)
    if (STORED / release / "model").exists():
        shutil.rmtree(folder / "model")
    shutil.copytree(STORED / release, folder, dirs_exist_ok=True)
    project.config = json.loads((folder / "config.json").read_text())
    if run:
        project.config = RUNS[run] | {"gguf_converter": gguf_models.CONVERTER, "quantiser": "llama.cpp"}
    project.config |= {"off_calibration": "none"}  # like `quantiser`, the changelog's step to keep things as they were
    return project


def table_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def stored_runs(project):
    """Return runs.csv without the columns of the settings that the releases lacked."""
    rows = table_of(project.results / "runs.csv")
    added = {(row.pop("quantiser"), row.pop("tensor_types")) for row in rows}
    assert added <= {(project.config.get("quantiser", "winnow"), ""), ("", "")}
    assert {row.pop("add_general_text") for row in rows} <= {"True", ""}
    assert {row.pop(name) for row in rows for name in ("vram_gb", "ram_gb", "context")} == {""}
    return without_added_figure(rows)


def without_added_figure(table):
    return [{name: cell for name, cell in row.items() if name != "kl_p999"} for row in table]


def with_one_verdict(table):
    return [{name.replace("_tolerance_verdict", "_verdict"): cell for name, cell in row.items()} for row in table]


def changed_files(project, before):
    return {path.name for path, _ in before.items() ^ project.times(*STORES).items()} - {"README.md"}


def winnow_files(folder):
    files = (path for path in folder.rglob("*") if path.suffix in READERS and path.parent.name != "tasks")
    return [path for path in files if path.parent.parent.name != "checkpoints" or path.name == "winnow.json"]


@pytest.mark.parametrize(
    "path",
    [path for release in RELEASES for path in winnow_files(STORED / release)],
    ids=lambda path: f"{path.parent.name[:12]}/{path.name[-24:]}",
)
def test_every_stored_file_opens_and_a_newer_one_is_refused_by_name(path, tmp_path):
    assert READERS[path.suffix](path) is not None
    newer = tmp_path / path.name
    newer.write_bytes(re.sub(rb'(format_version\\?": )1', rb"\g<1>2", path.read_bytes()))
    with pytest.raises(WinnowError, match=f"{re.escape(path.name)} has format version 2"):
        checksums.damage(tmp_path, newer)


def assert_same_cells(earlier_table, table):
    for earlier, now in zip(earlier_table, table, strict=True):
        assert now.keys() >= earlier.keys()
        assert float(now["kl"]) == pytest.approx(float(earlier["kl"]), abs=1e-7)  # measured again, in float32
        other = dict.fromkeys(("notes", "kl", "smoke_verdict"))  # the verdict was the paired test's
        assert now | other == now | earlier | other


def test_the_results_of_commit_5fe4d2b_stay_and_only_changed_methods_are_made_again(tmp_path):
    project = stored_project(tmp_path, "5fe4d2b")
    stores = ("heldout", "statistics", "plans", "refits", "checkpoints", "fidelity", "answers", "grades")
    table, before = project.summary(), project.times(*stores)
    assert "is damaged" not in project.run()
    for tokens in project.results.glob("tokens/*"):
        earlier = load_file(STORED / "5fe4d2b/results/tokens" / tokens.name)
        assert_close(vars(Tokens.load(tokens)), earlier, rtol=0, atol=0)
    done = {log.parent.name for log in project.results.glob("logs/*/*.log")}
    remade = {"plan_variant", "refit", "write_checkpoint", "generate"}
    assert done == {"sample_heldout", "describe_samples", "fidelity_reference", "fidelity", "grade", "report", *remade}
    assert all("reconstruct" in log.name for name in remade for log in project.results.glob(f"logs/{name}/*.log"))
    assert {path.name for path, _ in before.items() - project.times(*stores).items()} == {"README.md"}
    assert [row["method"] for row in table] == ["baseline", "reap", "reconstruct+refit"]
    assert_same_cells(table[:2], project.summary()[:2])
    assert table[2]["checkpoint"] != project.summary()[2]["checkpoint"]
    assert table[2]["checkpoint"] in (project.results / "runs.csv").read_text()
    gc.main([str(project.results), "--delete"])
    assert tiny.load(project.results / table[2]["checkpoint"]).config.num_local_experts == 6
    assert all(float(row["answer_kl"]) > 0 for row in project.summary()[1:])
    assert len((project.results / "runs.csv").read_text().splitlines()) == 1 + 2 * len(table)
    cards = (project.results / row["checkpoint"] / "README.md" for row in project.summary()[1:])
    assert all("| Answer KL, a.jsonl" in card.read_text() for card in cards)
    jobs = project.make(method="frequency", benchmarks="[]")
    assert jobs == [
        "plan_variant",
        "write_checkpoint",
        "fidelity",
        "report",
    ]


def test_the_results_of_commit_0d40bce_are_used_whole(tmp_path):
    project = stored_project(tmp_path, "0d40bce")
    table, runs, before = project.summary(), table_of(project.results / "runs.csv"), project.times(*STORES)
    assert project.make() == ["report"] and not changed_files(project, before)
    assert [row["format"] for row in table] == ["source", "source", "int4"] and float(table[2]["kl"]) > 0
    assert without_added_figure(project.summary()) == with_one_verdict(table)
    assert stored_runs(project) == with_one_verdict(runs)


@needs_llama_cpp
def test_the_workflow_makes_nothing_again_of_a_refit_int4_a_gguf_file_fidelity_and_grades(tmp_path):
    project = stored_project(tmp_path, "0d40bce-gguf", "scored")
    table, runs = table_of(tmp_path / "scored.csv"), table_of(project.results / "runs.csv")
    before = project.times(*STORES)
    project.run()
    assert {log.parent.name for log in project.results.glob("logs/*/*.log")} == {"describe_samples", "report"}
    assert not changed_files(project, before)
    assert [row["format"] for row in table] == ["source", "source", "int4", "Q4_0"] and float(table[3]["kl"]) > 0
    assert without_added_figure(project.summary()) == with_one_verdict(table)
    assert stored_runs(project) == with_one_verdict(runs)


@needs_llama_cpp
@pytest.mark.slow
def test_winnows_quantiser_makes_its_file_beside_a_stored_one_and_nothing_else(tmp_path):
    project = stored_project(tmp_path, "0d40bce-gguf", "scored")
    del project.config["quantiser"]
    before = project.times(*STORES)
    made = ["describe_samples", "sensitivity", "round_gguf", "fidelity", "generate", "grade", "report"]
    assert project.make() == made
    gc.main([str(project.results), "--delete"])
    assert {path.name for path, _ in before.items() - project.times(*STORES).items()} <= {"README.md"}
    assert len(list(project.results.glob("checkpoints/*Q4_0*/*.gguf"))) == 2


@needs_llama_cpp
def test_stored_formats_that_read_no_data_are_kept_whatever_the_seed(tmp_path):
    project = stored_project(tmp_path, "0d40bce-gguf", "all-experts")
    before = project.times(*STORES)
    assert project.make() == ["report"] and not changed_files(project, before)
    assert without_added_figure(project.summary()) == table_of(tmp_path / "all-experts.csv")
    assert project.make("quantise", seed=8) == project.make("quantise_gguf", seed=8, format="Q8_0") == []


@needs_llama_cpp
@pytest.mark.slow
def test_a_dry_run_knows_that_nothing_is_made_again_and_changes_nothing(tmp_path):
    project = stored_project(tmp_path, "0d40bce-gguf", "scored")
    before = project.times(".")
    assert planned_jobs(project.run("--dry-run")).keys() == {"all", "describe_samples", "report"}
    assert project.times(".") == before


@needs_llama_cpp
def test_a_stored_gguf_file_that_a_full_disk_cut_short_is_made_again_and_stays(tmp_path, capsys):
    project = stored_project(tmp_path, "0d40bce-gguf", "all-experts")
    (faulty,) = project.results.glob("checkpoints/*Q8_0*/*.gguf")
    faulty.write_bytes(faulty.read_bytes()[:-1000])
    checksums.record_checksums(project.results, faulty.parent)
    assert project.make("quantise_gguf") == ["convert_gguf", "quantise_gguf"]
    assert capsys.readouterr().err.count("fails a check that its release lacked") == 1
    assert len(list(project.results.glob("checkpoints/*Q8_0*/*.gguf"))) == 2
    assert project.make("quantise_gguf") == [] and not capsys.readouterr().err


def test_a_stored_int4_checkpoint_is_made_again_only_if_its_groups_change(tmp_path, monkeypatch):
    project = stored_project(tmp_path, "0d40bce")
    (stored,) = project.results.glob("checkpoints/*int4*")
    assert with_stored_keys(project.pipeline()).jobs("quantise")[0].location == stored
    shutil.copy(STORED / "0d40bce/results/runs/samples.json", project.results / "runs")
    monkeypatch.setattr(Split, "in_groups", lambda split, _sizes, _least, gpus: replace(split, group_size=32 // gpus))
    monkeypatch.setattr(quantise, "planned_gpus", lambda _: 2)
    assert with_stored_keys(project.pipeline()).jobs("quantise")[0].location != stored


@pytest.mark.parametrize(("release", "pattern"), [("5fe4d2b", "model-reap-*"), ("0d40bce", "model-reconstruct*")])
def test_a_stored_plan_and_refit_give_the_stored_checkpoint(tmp_path, release, pattern):
    project = stored_project(tmp_path, release)
    project.config |= {"method": "reap"} if release == "5fe4d2b" else {}
    (checkpoint,) = project.results.glob(f"checkpoints/{pattern}")
    weights = load_file(checkpoint / "model.safetensors")
    shutil.rmtree(checkpoint)
    assert project.make("write_checkpoint") == ["write_checkpoint"]
    assert_close(load_file(checkpoint / "model.safetensors"), weights, rtol=0, atol=0)


def test_a_plan_and_a_refit_of_an_earlier_method_are_made_again_from_the_stored_statistics(tmp_path):
    project = stored_project(tmp_path, "5fe4d2b")
    statistics = next(project.results.glob("statistics/a-*"))
    count = Tokens.load(next(project.results.glob("tokens/a-*"))).count
    assert read_statistics({statistics: 1}, 0).count.sum() == 2 * count
    assert read_probe({statistics: 1}, 0).weight.sum().round() == count
    before = project.times("statistics", "plans", "refits")
    jobs = project.make("write_checkpoint", method="reconstruct+refit")
    assert [name for name in jobs if name != "sample_heldout"] == ["plan_variant", "refit", "write_checkpoint"]
    assert before.items() < project.times("statistics", "plans", "refits").items()


def test_new_scores_are_computed_in_the_type_of_the_stored_ones(tmp_path):
    project = stored_project(tmp_path, "5fe4d2b")
    project.make("describe_layout")
    assert read_record(project.pipeline().answers[0].dtype_file) == {"dtype": "float32"}


def test_a_checkpoint_of_the_first_release_with_a_damaged_record_is_made_again(tmp_path, capsys):
    project = stored_project(tmp_path, "5fe4d2b")
    (checkpoint,) = project.results.glob("checkpoints/model-reap-*")
    copy = shutil.copytree(checkpoint, checkpoint.with_name("my-copy"))
    card = (copy / "README.md").read_bytes()
    (checkpoint / "winnow.json").write_text("{")
    assert project.make("write_checkpoint", method="reap") == ["write_checkpoint"]
    assert "is damaged" in capsys.readouterr().err and (copy / "README.md").read_bytes() == card


@needs_llama_cpp
def test_a_stored_gguf_file_is_not_given_up_because_llama_server_once_failed(tmp_path, monkeypatch):
    project = stored_project(tmp_path, "0d40bce-gguf", "all-experts")
    (stored,) = project.results.glob("checkpoints/*Q8_0*")
    (broken := tmp_path / "llama-server").write_text("#!/bin/sh\nexit 127\n")
    broken.chmod(0o755)
    pipeline = project.pipeline(format="Q8_0")
    with chdir(tmp_path), monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        assert with_stored_keys(pipeline).jobs("quantise_gguf")[0].location != stored
    assert project.make("quantise_gguf", format="Q8_0") == []


def test_a_stored_sample_with_the_same_tokens_gets_todays_warnings(tmp_path):
    project = stored_project(tmp_path, "0d40bce")
    (path,) = project.results.glob("tokens/*")
    tensors, record = read_tensors(path)
    write_tensors(path, tensors, **record | {"warnings": ["as an earlier release saw the rows"]})
    checksums.record_checksums(project.results, path)
    assert project.make() == ["describe_samples", "report"]
    assert read_tensor_record(path)["warnings"] == record["warnings"]
