"""Test the method of a run that names none, and `inspect` with the default data."""

import pytest

from winnow.errors import WinnowError

import tiny
from project import Project


def unnamed(folder, model):
    project = Project(folder, model)
    del project.config["method"]
    return project


def test_the_default_is_the_best_method_that_the_data_allows(tmp_path, checkpoint):
    project = unnamed(tmp_path, checkpoint("granite"))
    usual, short = project.pipeline().run, project.pipeline(dataset="a.jsonl:1").run
    assert [run.variants[0].method for run in (usual, short)] == ["reconstruct+refit", "reconstruct"]
    (notice,) = set(short.notices) - set(usual.notices)
    assert "The method is reconstruct" in notice and "needs two sequences" in notice


def test_a_model_that_rules_out_the_default_gets_the_next_best_unless_it_was_named(tmp_path):
    project = unnamed(tmp_path, tiny.synthetic("deepseek_v4", tmp_path / "model"))
    run = project.pipeline().run
    assert run.variants[0].method == "weighted_energy+refit" and "hash-routed" in run.notices[0]
    with pytest.raises(WinnowError, match=r"such as weighted_energy\+refit"):
        project.pipeline(method="reconstruct+refit")


@pytest.mark.slow
def test_inspect_needs_no_hub_for_the_default_data(tmp_path, checkpoint):
    project = unnamed(tmp_path, checkpoint("granite"))
    del project.config["dataset"]
    assert "keeps 6 experts" in project.run("inspect")
    assert "dataset=self-generated:256" in project.run("sample", succeeds=False)
