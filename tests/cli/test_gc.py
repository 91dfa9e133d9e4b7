"""Which runs `winnow gc` lets displace others."""

import shutil

import pytest

from winnow.cli import gc
from winnow.store.files import read_record, write_record
from winnow.store.garbage import record_needs

import tiny
from project import Project


@pytest.fixture(scope="module")
def finished(tmp_path_factory, checkpoint):
    project = Project(tmp_path_factory.mktemp("finished"), checkpoint("granite"))
    project.make()
    return project


@pytest.fixture
def project(finished, tmp_path):
    project = Project(tmp_path, finished.config["model"])
    shutil.copytree(finished.results, project.results)
    project.first = project.results / project.summary()[1]["checkpoint"]
    return project


def collect(project, *arguments):
    gc.main([str(project.results), "--delete", *arguments])


def change_rows(project, seed=3):
    tiny.write_rows(project.folder / "a.jsonl", seed=seed)


@pytest.mark.parametrize("last_stage", ["describe_layout", "sample_calibration", "write_checkpoint", "fidelity"])
@pytest.mark.parametrize("config", [{}, {"ratio": 0.5}], ids=["other rows", "other settings"])
def test_an_unfinished_run_displaces_nothing(project, last_stage, config):
    before = project.times("checkpoints", "divergence", "statistics", "plans", "tokens")
    change_rows(project)
    project.make(last_stage, **config)
    collect(project, "--keep", "1")
    assert all(path.exists() for path in before)


def test_a_finished_run_displaces_one_with_its_settings_and_others_only_beyond_keep(project):
    project.make(ratio=0.5)
    second = project.results / project.summary()[1]["checkpoint"]
    change_rows(project)
    project.make()
    third = project.results / project.summary()[1]["checkpoint"]
    collect(project)
    assert set(project.results.glob("checkpoints/*")) == {second, third}
    collect(project, "--keep", "1")
    assert set(project.results.glob("checkpoints/*")) == {third} and project.make() == []


def test_a_look_at_an_earlier_run_does_not_make_it_the_latest(project):
    project.make(ratio=0.5)
    latest = project.results / project.summary()[1]["checkpoint"]
    project.make("describe_layout")
    collect(project, "--keep", "1")
    assert latest.exists()


def test_a_finished_run_whose_checkpoint_was_deleted_displaces_nothing(project):
    project.make(ratio=0.5)
    shutil.rmtree(project.results / project.summary()[1]["checkpoint"])
    collect(project, "--keep", "1")
    assert project.first.exists()


def test_a_finished_run_that_has_no_weights_displaces_nothing(project):
    project.make(ratio=0.5)
    (project.results / project.summary()[1]["checkpoint"] / "model.safetensors").unlink()
    project.make(fit_gb=1, runtime="transformers")  # the original fits
    collect(project, "--keep", "1")
    assert project.first.exists()


def test_a_run_that_only_writes_displaces_its_like_and_no_finished_one(project):
    for seed in (3, 4):
        change_rows(project, seed)
        project.make("write_checkpoint")
        record_needs(project.results, project.pipeline().report.needs, "written")
    collect(project, "--keep", "1")
    assert set(project.results.glob("checkpoints/*")) == {
        project.first,
        project.pipeline().jobs("write_checkpoint")[0].location,
    }


def test_a_finished_run_whose_record_an_earlier_release_replaced_is_kept(project):
    (replaced,) = project.results.glob("runs/*.needs.json")
    change_rows(project)
    project.make("sample_calibration")
    replaced.unlink()
    (path,) = project.results.glob("runs/*.needs.json")
    write_record(path, {name: read_record(path)[name] for name in ("started", "keys", "checkpoints")})
    collect(project, "--keep", "1")
    assert project.first.exists() and any(project.results.glob("divergence/*"))
