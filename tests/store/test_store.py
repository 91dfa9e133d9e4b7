"""The results folder over time: damage, orphans, shards, devices and `winnow gc`."""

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
from winnow.run.config.settings import load_settings
from winnow.run.jobs import handover
from winnow.run.resolve.resolver import resolve
from winnow.store import checksums
from winnow.store.files import read_records, whole_folder

import tiny
from paths import STORED
from project import Project, planned_jobs


def stored_inputs(folder):
    project = Project(folder, "model")
    shutil.copytree(STORED / "inputs", folder, dirs_exist_ok=True)
    project.config = json.loads((folder / "config.json").read_text())
    return project


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = stored_inputs(tmp_path_factory.mktemp("finished"))
    project.make()
    return project


@pytest.fixture
def scored(finished, tmp_path):
    """Return a project with the results of a merge and its refit, scored."""
    project = stored_inputs(tmp_path)
    shutil.copytree(finished.results, project.results, ignore=shutil.ignore_patterns("logs"))
    return project


@pytest.fixture
def project(scored):
    scored.config |= {"benchmarks": "[]"}
    return scored


def test_damage_is_noticed_set_aside_and_rebuilt(project, capsys):
    assert "is damaged" not in project.run("--dry-run")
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
def test_shards_run_at_once_on_separate_devices_and_change_nothing(scored, tmp_path):
    project = scored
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


def test_joined_shards_give_the_statistics_and_answers_of_one_job(scored):
    project = scored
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
        "divergence",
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
    shutil.rmtree(project.results / "seals")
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
