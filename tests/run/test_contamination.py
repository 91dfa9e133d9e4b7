"""Test that no benchmark is scored on a model that was calibrated on its tasks."""

import json

import pytest
from safetensors.torch import load_file

from winnow.evaluate.code.benchmarks import RELEASES, parse_tasks, smoke_release
from winnow.report.contamination import MARK
from winnow.run.stored_tasks import unchecked_notices

import tiny
from project import Project

TASKS = parse_tasks(smoke_release(), "smoke")
QUESTION = "Which of these grains is the heaviest one?"


@pytest.fixture
def project(tmp_path, checkpoint):
    """Return a project whose a.jsonl is clean, and whose mixed.jsonl also has tasks. `tasks` has them as HumanEval."""
    project = Project(tmp_path, checkpoint("granite"))
    project.config |= {"decontaminate": "auto", "packing": False, "seq_len": 256, "fidelity": False, "limit": 1}
    project.config |= {"max_new_tokens": 2, "allow_unsandboxed": True, "dataset": "mixed.jsonl:12"}
    rows = [{"text": task["prompt"] + task["canonical_solution"]} for task in TASKS[:8]]
    rows += [{"prompt": f"{QUESTION} {n}", "response": "Barley"} for n in range(8)]
    rows += [{"text": f"Plain row {n}"} for n in range(14)]
    (tmp_path / "mixed.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / RELEASES["humaneval"].file_names[1]).write_bytes(smoke_release())
    return project


def calibration(project, **config):
    """Return the text that the run's checkpoint was calibrated on."""
    project.make("write_checkpoint", **config)
    (checkpoint,) = project.pipeline(**config).checkpoints.values()
    (name,) = json.loads(checkpoint.path.read_text())["token_files"]
    return tiny.tokenizer().decode(load_file(project.results / name)["input_ids"].flatten())


SCORED = {"benchmarks": "humaneval", "benchmark_data": "tasks"}


def test_getting_the_tasks_later_redoes_only_a_source_that_held_them(project, capsys):
    assert "def " in calibration(project)
    project.make("write_checkpoint", dataset="a.jsonl:4")
    assert "looks in" in unchecked_notices(project.pipeline(**SCORED))[0]
    assert "def " not in calibration(project, **SCORED)
    assert "holds tasks of humaneval" in capsys.readouterr().err
    assert project.make("write_checkpoint", dataset="a.jsonl:4", **SCORED) == []
    assert project.make("write_checkpoint", **SCORED) == [] and not unchecked_notices(project.pipeline(**SCORED))
    assert "def " not in calibration(project, seed=1, **SCORED)
    assert project.make("write_checkpoint", decontaminate="[]") == [], "that is the first checkpoint"


def test_results_whose_tokens_are_gone_are_not_taken_for_clean(project):
    assert "def " in calibration(project)
    next(project.results.glob("tokens/*")).unlink()
    assert "observe_sources" in project.make("write_checkpoint", **SCORED)


@pytest.mark.slow
def test_lm_evals_tasks_are_kept_out_unless_the_user_wants_them(project):
    folder = tiny.write_harness_tasks(project.folder / "harness")
    (project.folder / "sifting.jsonl").write_text(json.dumps({"q": QUESTION, "a": ["barley", "oats"], "n": 0}))
    scored = {"lm_eval_tasks": "sifting", "lm_eval_folder": folder}
    assert QUESTION in calibration(project) and QUESTION not in calibration(project, **scored)
    assert QUESTION not in calibration(project, seed=1, **scored)
    assert QUESTION in calibration(project, seed=1, decontaminate="[]", **scored)
    project.make(seed=1, decontaminate="[]", **scored)
    assert f"sifting: {MARK}" in project.summary()[1]["notes"]


@pytest.mark.slow
@pytest.mark.parametrize("decontaminate", ["[]", "auto"])
def test_a_score_is_marked_only_if_its_tasks_were_let_in(project, decontaminate):
    project.make(decontaminate=decontaminate, **SCORED)
    original, smaller = project.summary()
    card, is_let_in = (project.results / smaller["checkpoint"] / "README.md").read_text(), decontaminate == "[]"
    assert (f"humaneval, humaneval_plus: {MARK}" in smaller["notes"], MARK in card) == (is_let_in, is_let_in)
    assert MARK not in original["notes"]
