"""The results folder over time: releases, damage, orphans, shards, devices and `winnow gc`."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from datetime import datetime
from functools import partial
from itertools import combinations
from pathlib import Path

import pytest
import yaml
from filelock import FileLock
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from winnow.bundled import workflow_folder
from winnow.cli import gc, init
from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.prune.checkpoint.plan import Plan
from winnow.prune.observe.store import read_probe, read_statistics
from winnow.run.config.settings import load_settings
from winnow.run.jobs import handover
from winnow.run.resolve.resolver import resolve
from winnow.stages.plan import PlanVariant
from winnow.stages.refit import Refit
from winnow.store import checksums
from winnow.store.files import read_record, read_records, read_tensor_record, whole_folder

import tiny
from paths import STORED
from project import Project, planned_jobs

RELEASES = ("0.1", "0.2", "0.4", "0.5", "5fe4d2b/results", "0d40bce/results")
READERS = {".json": read_record, ".jsonl": read_records, ".safetensors": read_tensor_record}


def stored_project(folder, release):
    """Return a project with the results that a release made from the stored model, rows and config."""
    project = Project(folder, "model")
    shutil.copytree(STORED / "inputs", folder, dirs_exist_ok=True)
    shutil.copytree(STORED / release, project.results)
    project.config = json.loads((folder / "config.json").read_text())
    return project


@pytest.fixture
def project(tmp_path):
    project = stored_project(tmp_path, "0.1")
    project.config |= {"benchmarks": "[]"}
    return project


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


def test_an_earlier_releases_results_are_used_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(Refit, "version", 1)  # that of the stored refit
    project = stored_project(tmp_path, "0.1")
    (statistics,), (plan,) = project.results.glob("statistics/*.safetensors"), project.results.glob("plans/*/plan.json")
    count = Tokens.load(next(project.results.glob("tokens/*"))).count
    assert (
        read_statistics({statistics: 1}, 0).count.sum()
        == 2 * count
        == 2 * read_probe({statistics: 1}, 0).weight.sum().round()
    )
    assert Plan.load(plan).aligned
    old, before = project.summary(), project.times("statistics", "plans", "refits", "checkpoints", "answers")
    (tokens,) = project.results.glob("tokens/*")
    (checkpoint,) = project.results.glob("checkpoints/*")
    weights = load_file(checkpoint / "model.safetensors")
    project.make()
    assert not (project.results / "damaged").exists()
    assert list(project.results.glob("tokens/*")) == [tokens]
    assert_close(vars(Tokens.load(tokens)), load_file(STORED / "0.1/tokens" / tokens.name), rtol=0, atol=0)
    after = project.times("statistics", "plans", "refits", "checkpoints", "answers")
    assert {path.name for path, _ in before.items() ^ after.items()} == {"README.md"}
    assert_same_cells(old, project.summary())
    shutil.rmtree(checkpoint)  # from the stored plan and refit
    project.make("write_checkpoint")
    assert_close(load_file(checkpoint / "model.safetensors"), weights, rtol=0, atol=0)


def test_stored_self_generated_rows_and_their_refit_give_the_stored_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(Refit, "version", 2)  # those of the stored refit and plan
    monkeypatch.setattr(PlanVariant, "weighting_version", 2)
    project = stored_project(tmp_path, "0.5")
    project.config |= {"dataset": "a.jsonl:4,self-generated:2", "method": "reconstruct+refit", "benchmarks": "[]"}
    (checkpoint,) = project.results.glob("checkpoints/*")
    weights = load_file(checkpoint / "model.safetensors")
    shutil.rmtree(checkpoint)
    assert project.make("write_checkpoint") == ["write_checkpoint"]
    assert_close(load_file(checkpoint / "model.safetensors"), weights, rtol=0, atol=0)


def test_a_plan_and_a_refit_without_the_discount_are_made_again_from_the_stored_statistics(tmp_path):
    project = stored_project(tmp_path, "0.5")
    project.config |= {"dataset": "a.jsonl:4,self-generated:2", "method": "reconstruct+refit", "benchmarks": "[]"}
    before = project.times("statistics", "plans", "refits")
    assert project.make("write_checkpoint") == ["plan_variant", "refit", "write_checkpoint"]
    assert before.items() < project.times("statistics", "plans", "refits").items()


def assert_same_cells(earlier_table, table):
    for earlier, now in zip(earlier_table, table, strict=True):
        assert list(now)[: len(earlier)] == list(earlier)
        assert float(now["kl"]) == pytest.approx(float(earlier["kl"]), abs=1e-7)  # measured again, in float32
        assert now | {"notes": "", "kl": ""} == now | earlier | {"notes": "", "kl": ""}


def test_the_results_of_commit_5fe4d2b_stay_and_only_changed_methods_are_made_again(tmp_path):
    project = stored_project(tmp_path, "5fe4d2b/results")
    project.config = json.loads((STORED / "5fe4d2b/config.json").read_text())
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
    project = stored_project(tmp_path, "0d40bce/results")
    shutil.rmtree(tmp_path / "model")
    shutil.copytree(STORED / "0d40bce/model", tmp_path / "model")
    project.config = json.loads((STORED / "0d40bce/config.json").read_text())
    stores = ("statistics", "plans", "refits", "checkpoints", "fidelity", "divergence", "answers", "grades")
    table, before = project.summary(), project.times(*stores)
    for stale in project.results.glob("runs/*.reported"):  # so that the table is made from the stored results
        stale.unlink()
    assert set(project.make()) <= {"describe_samples", "report"}
    assert {path.name for path, _ in before.items() ^ project.times(*stores).items()} <= {"README.md"}
    assert [row["format"] for row in table] == ["source", "source", "int4"] and float(table[2]["kl"]) > 0
    assert project.summary() == table


def test_damage_is_noticed_set_aside_and_rebuilt(project, capsys):
    assert "is damaged" not in project.run("--dry-run")
    shutil.rmtree(project.results / "checkpoints")  # that of the earlier refit, which this run does not need
    project.make("fidelity")
    (weights,), (tokens,) = project.results.glob("checkpoints/*/model.safetensors"), project.results.glob("tokens/*")
    whole, edited = weights.read_bytes(), weights.with_name("README.md")
    edited.write_text("My own card")
    os.utime(weights)
    assert "write_checkpoint" not in planned_jobs(project.run("--dry-run"))
    weights.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    tokens.write_bytes(tokens.read_bytes()[:50])
    before = project.times("statistics", "refits", "fidelity")
    assert project.run("--dry-run").count("is damaged") == 2 and weights.exists()
    project.make()
    printed = capsys.readouterr().err
    assert "model.safetensors has changed since it was written" in printed and printed.count("is damaged") == 2
    assert weights.read_bytes() == whole and Tokens.load(tokens).count
    assert project.times("statistics", "refits", "fidelity") == before
    assert [path.read_text() for path in project.results.glob("damaged/*/README.md")] == ["My own card"]


def test_a_changed_weight_redoes_all_but_the_tokens_and_a_dry_run_says_the_disk(project):
    path = project.folder / "model/model.safetensors"
    save_file({name: tensor + (name == "model.norm.weight") for name, tensor in load_file(path).items()}, path)
    printed = project.run("--dry-run")
    assert {"observe_sources", "refit", "fidelity"} <= set(
        planned_jobs(printed)
    ) and "sample_calibration" not in planned_jobs(printed)
    forecast = float(re.search(r"Disk: about .*checkpoints ([\d.e-]+)", printed)[1])
    assert forecast == pytest.approx(float(project.summary()[1]["size_gb"]), rel=0.01)


@pytest.mark.slow
def test_what_an_orphaned_job_finishes_is_not_done_again(project):
    project.config |= {"method": "ream", "fidelity": "false"}
    first = project.start("write", stdout=subprocess.DEVNULL, start_new_session=True)
    while not any("started as" in log.read_text() for log in project.results.glob("logs/write_checkpoint/*.log")):
        assert first.poll() is None
        time.sleep(0.02)
    os.killpg(first.pid, signal.SIGSTOP)
    first.kill()
    first.wait()
    second = project.start("write", stdout=subprocess.PIPE)
    try:
        assert any("waiting for a job of an earlier run" in line for line in second.stdout)
    finally:
        os.killpg(first.pid, signal.SIGCONT)
    assert "Nothing to be done" in second.communicate()[0]
    assert tiny.load(next(project.results.glob("checkpoints/*ream-*"))).config.num_local_experts == 6


@pytest.mark.slow
def test_shards_run_at_once_on_separate_devices_and_change_nothing(tmp_path):
    project = stored_project(tmp_path, "0.1")
    project.environment |= {"CUDA_VISIBLE_DEVICES": "4,6", "TMPDIR": str(tmp_path)}
    paths = [next(project.results.glob(pattern)) for pattern in ("statistics/*.safetensors", "answers/*original*")]
    expected = [load_file(paths[0]), [answer["code"] for answer in read_records(paths[1])]]
    for path in paths:
        path.unlink()
    project.run("observe", *(str(path.relative_to(tmp_path)) for path in paths[1:]), shards=3)
    assert_close(load_file(paths[0]), expected[0], rtol=1e-4, atol=1e-5)
    assert [answer["code"] for answer in read_records(paths[1])] == expected[1]
    assert not list(project.results.glob("shards/*"))

    spans = []
    for log in project.results.glob("logs/*_shard/*.log"):
        times = re.findall(r"^(\S+ \S+) INFO (?:Its devices|Done in)", log.read_text(), re.MULTILINE)
        spans.append((re.search(r"Its devices: (.*)", log.read_text())[1], *map(datetime.fromisoformat, times)))
    overlapping = [
        {a[0], b[0]} for a, b in combinations(spans, 2) if (min(a[2], b[2]) - max(a[1], b[1])).total_seconds() > 0.5
    ]
    assert len(spans) == 6 and overlapping and all(pair == {"4", "6"} for pair in overlapping)


def test_joined_shards_give_the_statistics_and_answers_of_one_job(tmp_path, monkeypatch):
    monkeypatch.setattr(Refit, "version", 1)  # that of the stored refit
    project = stored_project(tmp_path, "0.1")
    paths = [next(project.results.glob(pattern)) for pattern in ("statistics/*.safetensors", "answers/*original*")]
    expected = [load_file(paths[0]), [answer["code"] for answer in read_records(paths[1])]]
    for path in paths:
        path.unlink()
    project.make("sample_heldout")
    assert project.make("observe_sources", shards=3) == [*["observe_shard"] * 3, "observe_sources"]
    assert project.make("generate", shards=3) == [*["generate_shard"] * 3, "generate"]
    assert_close(load_file(paths[0]), expected[0], rtol=1e-4, atol=1e-5)
    assert [answer["code"] for answer in read_records(paths[1])] == expected[1]


def test_gc_lists_and_then_removes_only_what_no_kept_run_needs(project, capsys):
    project.config |= {"fidelity": "false"}
    project.make(method="reap")
    project.make("describe_layout", method="reap", ratio=0.5)  # which is not finished, and so displaces none
    (old,) = project.results.glob("checkpoints/*refit*")
    users_folders = [
        "checkpoints/tuned-202612261200",
        f"checkpoints/{old.name}.edited",
        "scratch/thesis",
        f"damaged/1-{old.name}",
    ]
    for name in (*users_folders, "scratch/refit-killed-0123456789ab"):
        (project.results / name).mkdir(parents=True)

    def listed(*arguments):
        gc.main([str(project.results), *arguments])
        *lines, last_line = capsys.readouterr().out.splitlines()
        assert re.match(r"Looked at [1-9]\d* artifacts in .*, for [1-9] of [1-9] runs", last_line)
        return {Path(line.split("GB  ")[1]).parent.name for line in lines}

    capsys.readouterr()
    assert listed() == {"scratch"}
    before = project.times("checkpoints")
    assert listed("--keep", "1") == {
        "scratch",
        "plans",
        "refits",
        "checkpoints",
        "fidelity",
        "heldout",
        "answers",
        "grades",
    }
    assert project.times("checkpoints") == before
    listed("--keep", "1", "--delete")
    assert all((project.results / name).exists() for name in users_folders) and not old.exists()
    assert listed() == set() and "Nothing to be done" in project.run("write", "observe", "--dry-run", method="reap")


def test_gc_keeps_a_checkpoint_that_a_kept_run_compares_and_refuses_another_folder(project, capsys):
    (old,) = project.results.glob("checkpoints/*")
    project.make(method="reap", compare=old, fidelity="false")
    gc.main([str(project.results), "--keep", "1", "--delete"])
    assert (old / "model.safetensors").exists() and not any(project.results.glob("refits/*"))
    (project.folder / "runs").mkdir()
    with pytest.raises(WinnowError, match="not a results folder"):
        gc.main([str(project.folder)])


def test_a_job_gets_the_run_that_submitted_it_unless_a_later_one_took_over(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    config = {"model": "model", "dataset": "python-stdlib:2", "benchmarks": [], "decontaminate": [], "ratio": "0.5"}
    run = resolve(load_settings(config))
    variable = handover.hand_over(run, config)
    queued = os.environ[variable]
    assert handover.received({"seed": "edited since"}, if_latest=True) == (load_settings(config), run)
    handover.hand_over(run, config)
    os.environ[variable] = queued
    assert handover.received(config) == (load_settings(config), run)
    with pytest.raises(WinnowError, match="later run has taken over"):
        handover.received(config, if_latest=True)


def test_a_checkpoint_without_checksums_or_weights_is_damaged(project):
    (weights,) = project.results.glob("checkpoints/*/model.safetensors")
    weights.unlink()
    assert "can't be read" in checksums.damage(project.results, weights.parent)


def test_a_folder_takes_its_name_only_when_it_has_been_copied_whole(tmp_path, monkeypatch):
    def broken_copy(draft, target):
        shutil.copytree(draft, target)
        raise KeyboardInterrupt

    (tmp_path / "far").mkdir()
    (tmp_path / "link").symlink_to("far")
    with whole_folder(tmp_path / "link") as draft:
        (draft / "a").touch()
    assert (tmp_path / "far/a").exists()
    monkeypatch.setattr(shutil, "move", broken_copy)
    with pytest.raises(KeyboardInterrupt), whole_folder(tmp_path / "whole", tmp_path / "draft") as draft:
        (draft / "a").touch()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["draft", "far", "link"]


def test_init_writes_a_config_that_is_read_and_overwrites_nothing(project, capsys):
    init.main([str(project.folder)])
    config = project.folder / "winnow.yaml"
    config.write_text(config.read_text().replace("# multiple_of: 1", "multiple_of: 4"))
    init.main([str(project.folder)])
    assert capsys.readouterr().out.count("Kept") == 3 and (project.folder / "profiles/slurm/config.yaml").exists()
    assert "keeps 4 experts" in project.run("inspect")
    assert yaml.safe_load(config.read_text()).keys() == {"model", "multiple_of"}


@pytest.mark.slow
def test_the_workflow_is_a_module_and_passes_the_linter(project):
    snakefile = f"""
module winnow:
    snakefile: {str(workflow_folder() / "Snakefile")!r}
    config: {project.config | {"method": "frequency", "benchmarks": [], "decontaminate": []}!r}

use rule * from winnow as smaller_*
"""
    (project.folder / "Snakefile").write_text(snakefile)
    command = [sys.executable, "-m", "snakemake", "smaller_plan", "--cores", "1"]
    for path in project.results.rglob("*"):
        os.utime(path, (0, 0))  # older than the scripts, as after an upgrade
    documented = ["--rerun-triggers", "mtime", "--nolock", "--ignore-incomplete"]
    run = partial(subprocess.run, cwd=project.folder, env=project.environment, capture_output=True, text=True)
    assert run([*command, "--dry-run"], check=True).stderr.count("Pass --rerun-triggers mtime") == 1
    assert "Pass --rerun-triggers" not in run(command + documented, check=True).stderr
    assert len(list(project.results.glob("plans/*frequency*/plan.json"))) == 1
    with FileLock(project.results / ".lock"):
        second = run(command)
    assert second.returncode and "in use by another run" in second.stderr
    assert "good condition" in project.run("--lint", "text")
