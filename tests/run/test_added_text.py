"""`reconstruct` reads a little general text beside a named `dataset`, and the published methods don't."""

import json

import pytest
from torch.testing import assert_close

from winnow import api
from winnow.data.sources.general_text import ADDED, general_rows
from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.run.stored_tasks import has_results
from winnow.store.files import read_tensor_record

import tiny
from project import Project

OURS = "reconstruct+refit"


@pytest.fixture
def project(tmp_path, checkpoint):
    project = Project(tmp_path, checkpoint("granite"))
    tiny.write_rows(tmp_path / "a.jsonl", count=200, seed=1)
    project.config |= {"dataset": "a.jsonl:30", "method": OURS, "ratio": 0.5, "probe_tokens": 256}
    return project


def added_rows(pipeline):
    return sum(sample.sequences for sample in pipeline.samples if sample.title == ADDED)


def paths(pipeline, *stages):
    return {job.path for job in pipeline.jobs(*stages)}


def records(project):
    found = (json.loads(path.read_text()) for path in project.results.glob("checkpoints/*/winnow.json"))
    return {record["settings"]["method"]: record for record in found}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, 3),
        ({"batch_size": 2}, 6),
        ({"dataset": "a.jsonl:5000"}, len(general_rows(ADDED))),
        ({"dataset": "a.jsonl:9"}, 0),
        ({"seq_len": 340}, 6),
        ({"seq_len": 340, "packing": False}, 3),
        ({"dataset": "a.jsonl:30,b.jsonl:70", "source_weights": "{b.jsonl: 0}"}, 3),
        ({"dataset": "a.jsonl:30,self-generated:2"}, 0),
        ({"add_general_text": False}, 0),
        ({"method": "reap+refit"}, 0),
    ],
)
def test_it_is_up_to_a_tenth_of_data_that_has_no_general_text(project, config, expected):
    pipeline = project.pipeline(**config)
    assert added_rows(pipeline) == expected
    assert any("add_general_text=false" in notice for notice in pipeline.run.notices) == bool(expected)


def test_a_methods_results_do_not_depend_on_the_others_of_its_run(project):
    both, ours, published = (project.pipeline(method=method) for method in (f"reap,{OURS}", OURS, "reap"))
    stages = ("plan_variant", "refit", "write_checkpoint", "sample_heldout", "fidelity")
    assert paths(both, *stages) == paths(ours, *stages) | paths(published, *stages)
    without = project.pipeline(add_general_text=False)
    assert paths(without, "sample_heldout") == paths(ours, "sample_heldout")
    assert not paths(without, "plan_variant", "refit") & paths(ours, "plan_variant", "refit")


def test_only_reconstruct_reads_it_and_its_recipe_gives_the_same_checkpoint(project):
    project.make(method=f"reap,{OURS}")
    ours, published = records(project)[OURS], records(project)["reap"]
    (added,) = set(ours["token_files"]) - set(published["token_files"])
    counts = [Tokens.load(project.results / file).count for file in (*published["token_files"], added)]
    assert ours["refit"]["fitting_tokens"] + ours["refit"]["checking_tokens"] == sum(counts) > counts[0] == 30 * 64
    assert ADDED in (project.results / "data.md").read_text() and "add_general_text" not in published["settings"]
    cards = [path.read_text() for path in project.results.glob("checkpoints/*/README.md")]
    assert sorted(("`reap`" in card, "Winnow's general text" in card) for card in cards) == [(0, 1), (1, 0)]
    recipe = {key: ours["settings"][key] for key in ("dataset", "add_general_text")}
    assert recipe == {"dataset": "a.jsonl:30", "add_general_text": True}
    assert not project.make("write_checkpoint", **recipe) + project.make("write_checkpoint", method="reap")


def test_it_counts_as_much_whatever_the_scale_of_the_source_weights(project):
    pipeline = project.pipeline(dataset="a.jsonl:30,b.jsonl:2", source_weights="{a.jsonl: 0.1, b.jsonl: 0.3}")
    (plan,) = pipeline.jobs("plan_variant")
    assert {sample.title: weight for sample, weight in plan.tokens.items()}[ADDED] == pytest.approx(0.2)


def test_a_stored_plan_of_a_published_method_was_not_made_from_it(project):
    project.make("plan_variant", method="reap")
    both = project.pipeline(method="reap,reconstruct")
    assert {sample.title: has_results(both, sample) for sample in both.samples} == {"a.jsonl": True, ADDED: False}
    made = project.make("plan_variant", method="reap,reconstruct")
    assert made == ["sample_calibration", "observe_sources", "plan_variant"]


@pytest.mark.slow
def test_the_workflow_adds_reconstruct_to_a_finished_run_and_redoes_nothing(project):
    del project.config["decontaminate"]
    project.config |= {"benchmarks": "smoke", "limit": 1, "max_new_tokens": 2}
    project.run(method="reap")
    before = project.times("tokens", "plans", "checkpoints", "divergence")
    assert "is gone" not in project.run(method="reap,reconstruct")
    assert before.items() < project.times("tokens", "plans", "checkpoints", "divergence").items()
    assert [row["method"] for row in project.summary()] == ["baseline", "reap", "reconstruct"]


def test_rows_that_the_template_refuses_are_left_out(project, tmp_path):
    refusal = "{% if messages[0].role != 'system' %}{{ raise_exception('A system turn comes first') }}{% endif %}"
    (tmp_path / "strict.jinja").write_text(refusal + tiny.TEMPLATE)
    rows = [json.loads(line) | {"system": "Sift."} for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    project.config["chat_template"] = tmp_path / "strict.jinja"
    project.make("sample_calibration")
    (added,) = (read_tensor_record(sample.path) for sample in project.pipeline().samples if sample.title == ADDED)
    assert added["sequences"] == 3 and added["skipped"]


def test_the_library_does_not_refit_on_it_alone(project, tmp_path):
    model = tiny.load(project.config["model"])
    seen = api.observe(model, f"{tmp_path / 'a.jsonl'}:1", seq_len=1800, decontaminate=[], probe_tokens=64)
    assert seen._with_added_text
    with pytest.raises(WinnowError, match="needs two sequences"):
        api.plan(seen, method=OURS)


@pytest.mark.parametrize("method", [OURS, tiny.slow("reap+refit")])
def test_the_library_gives_the_workflows_checkpoint(project, tmp_path, method):
    project.make("write_checkpoint", method=method)
    (expected,) = project.results.glob("checkpoints/*")
    options = {"seq_len": 64, "decontaminate": [], "probe_tokens": 256}
    seen = api.observe(tiny.load(project.config["model"]), f"{tmp_path / 'a.jsonl'}:30", **options)
    written = api.write(api.plan(seen, ratio=0.5, method=method), tmp_path / "smaller")
    assert_close(tiny.stored_tensors(written), tiny.stored_tensors(expected), rtol=1e-4, atol=1e-5)
    ours, theirs = json.loads((written / "winnow.json").read_text()), records(project)[method]
    assert ours["data"] == theirs["data"]
    assert ours["settings"].get("add_general_text") == theirs["settings"].get("add_general_text")


def test_it_shares_no_passage_with_the_text_that_is_measured():
    def runs(rows):
        texts = (text for row in rows for text in row.values())
        return {text[start : start + 40] for text in texts for start in range(len(text) - 39)}

    assert runs(general_rows(ADDED)) and not runs(general_rows(ADDED)) & runs(general_rows())
