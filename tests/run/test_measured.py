"""Scores belong to the bytes that were scored."""

import csv
import shutil

import pytest

from winnow.cli import gc
from winnow.errors import WinnowError
from winnow.prune.checkpoint import write
from winnow.stages.fidelity import Fidelity
from winnow.store.files import read_records, write_record

import gguf_models
import project as support
import tiny
from project import Project

MEASURED = ("divergence", "answers", "grades", "lm-eval")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, checkpoint):
    project = Project(tmp_path_factory.mktemp("measured"), checkpoint("granite"))
    tiny.write_harness_tasks(project.folder / "tasks")
    project.config |= {"benchmarks": "smoke", "limit": 2, "max_new_tokens": 4, "allow_unsandboxed": True}
    project.config |= {"lm_eval_folder": "tasks", "lm_eval_tasks": "sifting", "baseline": False, "format": "fp8"}
    project.make(limit=3, benchmarks="[]")
    project.make()
    return project


@pytest.fixture(params=["this release's", "an earlier release's"])
def project(finished, tmp_path, request):
    shutil.copytree(finished.folder, tmp_path, dirs_exist_ok=True)
    project = Project(tmp_path, finished.config["model"])
    project.config = finished.config
    if request.param != "this release's":
        shutil.rmtree(project.results / "seals/measured")
        (project.results / "seals/inherited.json").unlink()
    shutil.rmtree(project.results / project.summary()[1]["checkpoint"])
    return project


@pytest.fixture
def other_bytes(monkeypatch):
    """Make every checkpoint come out with other weights, as from another tool."""
    describe = write.write_description

    def changed(folder, *arguments):
        tiny.rewrite(folder, lambda name, tensor: {name: -tensor.abs() if name == "model.norm.weight" else tensor})
        describe(folder, *arguments)

    return lambda: monkeypatch.setattr(write, "write_description", changed)


def test_a_model_that_is_made_again_with_the_same_bytes_keeps_its_scores(project):
    table = project.summary()
    before = {path: time for path, time in project.times(*MEASURED).items() if path.suffix != ".done"}
    project.make("quantise")
    gc.main([str(project.results), "--delete"])
    project.make()
    assert project.summary() == table and before.items() <= project.times(*MEASURED).items()


@pytest.mark.slow
def test_a_model_that_is_made_again_with_other_bytes_is_measured_again(project, other_bytes):
    old, (answers,) = project.summary()[1], project.results.glob("answers/*")
    old_answers = read_records(answers)
    saved = {"answers": {f"{answer['task_id']} 0": answer for answer in old_answers}, "begun": {}}
    (job,) = project.pipeline().answers
    write_record(project.results / f"progress/generate-{job.key}/progress.json", saved)
    before = project.times(*MEASURED)
    other_bytes()
    project.make()
    fresh = project.folder / "fresh"
    project.make(results=fresh)
    with (fresh / "summary.csv").open() as table:
        assert project.summary() == list(csv.DictReader(table)) and project.summary()[1]["kl"] != old["kl"]
    assert read_records(answers) == read_records(fresh / "answers" / answers.name) != old_answers
    assert {path.parent.name for path, _ in before.items() & project.times(*MEASURED).items()} == {"lm-eval"}

    # The other run's scores, which rest on more tasks, are of the first bytes too.
    assert "3 tasks" not in (project.results / old["checkpoint"] / "README.md").read_text()
    with (project.results / "runs.csv").open() as table:
        rows = {row["limit"]: row["checkpoint"] for row in csv.DictReader(table) if row["method"] != "baseline"}
    assert rows == {"3": "", "2": old["checkpoint"]}
    assert project.make(limit=3, benchmarks="[]") == ["fetch_harness_data", "harness", "report"]
    assert not before.items() & project.times(*MEASURED).items()


def test_a_copied_checkpoint_that_comes_out_otherwise_is_not_reported_with_old_scores(
    tmp_path, checkpoint, other_bytes
):
    project = Project(tmp_path, checkpoint("granite"))
    project.make()
    old = project.summary()[1]["kl"]
    shutil.rmtree(project.results / "checkpoints")
    other_bytes()
    with pytest.raises(WinnowError, match="measured on other bytes"):
        project.make()
    assert project.make() == [Fidelity.name, "report"] and project.summary()[1]["kl"] != old


@gguf_models.needs_llama_cpp
@pytest.mark.slow
def test_a_gguf_file_from_other_tools_gets_its_own_fidelity(tmp_path):
    model = tiny.copy(gguf_models.shared("granite"), tmp_path / "model")
    (model / "LICENSE").write_text("Terms")
    project = Project(tmp_path, model)
    project.config |= {"gguf_converter": gguf_models.CONVERTER, "format": "Q8_0", "ratio": 0}
    project.make()
    first = project.summary()[1]
    assert (project.results / first["checkpoint"] / "LICENSE").read_text() == "Terms"
    next(project.results.glob("checkpoints/*/*.gguf")).unlink()
    (coarser := tmp_path / "llama-quantize").write_text(
        f'#!/bin/sh\nexec {shutil.which("llama-quantize")} --tensor-type ffn_down_exps=q2_k "$@"'
    )
    coarser.chmod(0o755)
    project.environment["PATH"] = f"{tmp_path}:{project.environment['PATH']}"
    project.run()
    second = project.summary()[1]
    assert second["checkpoint"] == first["checkpoint"] and float(second["kl"]) > 2 * float(first["kl"])


def test_a_host_that_cannot_grade_keeps_stored_grades_and_shows_none_of_other_answers(finished, tmp_path, monkeypatch):
    shutil.copytree(finished.folder, tmp_path, dirs_exist_ok=True)
    project = Project(tmp_path, finished.config["model"])
    project.config, (grades,) = finished.config, project.results.glob("grades/*")
    resolve = support.resolve
    monkeypatch.setattr(support, "resolve", lambda given: resolve(given).model_copy(update={"can_grade": False}))
    project.make()
    gc.main([str(project.results), "--delete"])
    assert grades.exists()
    shutil.rmtree(project.results / "answers")
    project.make()
    assert project.summary()[1]["smoke"] == "awaits sandbox"
