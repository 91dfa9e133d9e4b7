"""An earlier release's token files are drawn again: they gain their labels, or their source gets a new key."""

import json
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from winnow.data.chat.template import ChatTemplate
from winnow.data.sampling.labels import Labels
from winnow.data.tokens import Tokens
from winnow.model.tensors.files import read_tensors, write_tensors
from winnow.run.migration import redraw_notices
from winnow.run.repair import open_results
from winnow.store import checksums
from winnow.store.files import read_tensor_record

from paths import STORED
from project import Project

EARLIER = STORED / "5fe4d2b/results"
A, B = "tokens/a-a05fc36cb3d4.safetensors", "tokens/b-3657d2d59914.safetensors"
STORES = ("tokens", "heldout", "statistics", "plans", "refits", "checkpoints")


def earlier_project(folder):
    project = Project(folder, "model")
    shutil.copytree(STORED / "inputs", folder, dirs_exist_ok=True)
    shutil.copytree(EARLIER, project.results)
    project.config = json.loads((STORED / "5fe4d2b/config.json").read_text())
    project.config |= {"method": "reap", "benchmarks": "[]", "off_calibration": "none"}
    return project


@pytest.fixture
def project(tmp_path):
    return earlier_project(tmp_path)


@pytest.fixture
def b_reads_differently(monkeypatch):
    """Correct the rendering of b.jsonl's rows, as a release might."""
    rows = {json.loads(line)["instruction"] for line in (STORED / "inputs/b.jsonl").read_text().splitlines()}
    render = ChatTemplate.render

    def corrected(self, example):
        rendered = render(self, example)
        is_of_b = example.messages[0]["content"] in rows
        return replace(rendered, text=rendered.text.replace(" ", "_")) if is_of_b else rendered

    monkeypatch.setattr(ChatTemplate, "render", corrected)


def checked(project):
    """Start a run as far as its first job, and return its token files by use and source."""
    pipeline = project.pipeline()
    with chdir(project.folder):
        pipeline = open_results(pipeline)
    samples = (*pipeline.samples, *pipeline.heldout)
    return {f"{sample.path.parent.name} {sample.title}": sample.path for sample in samples}


def contents(results, *folders):
    files = (path for folder in folders for path in (results / folder).rglob("*") if path.is_file())
    files = (path for path in files if path.name != "README.md")  # a card is renewed
    return {path.relative_to(results).as_posix(): path.read_bytes() for path in files}


def test_the_same_tokens_gain_labels_and_keep_their_results(project, capsys):
    assert project.make("write_checkpoint") == []
    assert capsys.readouterr().err.count("again, to check") == 2
    for name in (A, B):
        tokens = Tokens.load(project.results / name)
        assert torch.equal(tokens.input_ids, Tokens.load(EARLIER / name).input_ids)
        assert len(Labels.load(project.results / name).kinds) == tokens.count
    assert not list(project.results.glob("runs/*.described")), "the tables show the files' records"
    before = project.times(*STORES)
    assert project.make("write_checkpoint") == [] and not capsys.readouterr().err
    assert project.times(*STORES) == before
    assert contents(project.results, *STORES[1:]) == contents(EARLIER, *STORES[1:])


def test_other_tokens_get_a_new_key_and_only_their_source_is_observed_again(project, b_reads_differently, capsys):
    jobs = project.make("write_checkpoint")
    assert [name for name in jobs if name != "sample_heldout"] == [
        "sample_calibration",
        "observe_sources",
        "plan_variant",
        "write_checkpoint",
    ]
    printed = capsys.readouterr().err
    assert "b.jsonl: this release reads or renders some rows differently" in printed and "a.jsonl: this" not in printed
    now, earlier = contents(project.results, *STORES), contents(EARLIER, *STORES)
    assert {name for name in earlier if now[name] != earlier[name]} == {A}
    assert [len(list(project.results.glob(f"statistics/{source}-*"))) for source in "ab"] == [1, 2]

    files = checked(project)
    assert "_" in "".join(read_tensor_record(files["tokens b.jsonl"])["examples"])
    (project.results / "pins.json").unlink()
    (project.results / B).unlink()  # as `winnow gc` does
    assert checked(project) == files and project.make("write_checkpoint") == [] and not capsys.readouterr().err


def test_a_lost_token_file_keeps_its_results_only_if_it_had_been_checked(project, capsys):
    (project.results / B).unlink()
    files = checked(project)
    assert files["tokens b.jsonl"] != project.results / B and "token file is gone" in capsys.readouterr().err
    (project.results / A).unlink()
    assert checked(project) == files and files["tokens a.jsonl"] == project.results / A


@pytest.mark.parametrize("changed", [None, "input_ids", "kinds"])
def test_held_out_files_of_an_earlier_revision_keep_their_key_unless_tokens_or_labels_differ(project, changed):
    project.make("sample_heldout")
    files = checked(project)
    tensors, record = read_tensors(path := files["heldout a.jsonl"])
    record["sampling_revision"] = 1
    (project.results / "runs/samples.json").unlink()
    write_tensors(path, {name: tensor + int(name == changed) for name, tensor in tensors.items()}, **record)
    checksums.record_checksums(project.results, path)
    assert {name for name, _ in checked(project).items() - files.items()} == ({"heldout a.jsonl"} if changed else set())
    assert not redraw_notices(project.pipeline())


def test_an_interruption_before_any_rename_changes_no_outcome(tmp_path, b_reads_differently, monkeypatch):
    expected = [path.name for path in checked(earlier_project(tmp_path)).values()]
    rename, renames, fatal = Path.replace, [], 0

    def interrupted(path, target):
        renames.append(target)
        if len(renames) == fatal:
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    for step in range(1, 99):
        (tmp_path / str(step)).mkdir()
        pipeline = (project := earlier_project(tmp_path / str(step))).pipeline()
        fatal, renames[:] = step, []
        try:
            with chdir(project.folder):
                open_results(pipeline)
            break
        except KeyboardInterrupt:
            fatal = 0
        assert [path.name for path in checked(project).values()] == expected
        assert not (project.results / "damaged").exists() and len(Labels.load(project.results / A).kinds)
        assert (project.results / B).read_bytes() == (EARLIER / B).read_bytes()
    assert 5 < step < 98


def test_a_dry_run_says_what_a_run_would_check_and_changes_no_artifact(project):
    assert project.run("--dry-run").count("A run draws it again first") == 2
    assert contents(project.results, *STORES) == contents(EARLIER, *STORES)
    assert not (project.results / "runs/samples.json").exists()


@pytest.mark.slow
def test_the_jobs_of_a_run_use_the_new_key(project):
    tensors, record = read_tensors(project.results / B)
    write_tensors(project.results / B, tensors | {"input_ids": tensors["input_ids"].flip(1)}, **record)
    checksums.record_checksums(project.results, project.results / B)
    assert "b.jsonl: this release reads" in project.run("observe", fidelity="false")
    (new,) = set(project.results.glob("tokens/b-*")) - {project.results / B}
    assert torch.equal(Tokens.load(new).input_ids, Tokens.load(EARLIER / B).input_ids)
    assert len(list(project.results.glob("statistics/b-*"))) == 2
    assert "Nothing to be done" in project.run("observe", "--dry-run", fidelity="false")
