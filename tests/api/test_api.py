import json

import pytest
import torch
from torch.testing import assert_close

from winnow import api
from winnow.evaluate.code.benchmarks import RELEASES

import planning
import tiny
from project import Project

TOKENS = tiny.tokens([16, 3, 9, 12, 16])
BATCHES = [vars(part) for part in TOKENS.split(32)]


@pytest.mark.parametrize("method", ["reap", "reconstruct", "m_smoe"])
@pytest.mark.parametrize("name", ["qwen3", "glm"])
def test_a_loaded_model_gives_the_checkpoint_that_its_files_do(checkpoint, tmp_path, name, method):
    folder, model = checkpoint(name), tiny.load(checkpoint(name))
    before = model(TOKENS.input_ids).logits
    seen = api.observe(model, iter(BATCHES))
    assert {sum(counts) for counts in seen.routed_tokens.values()} == {2 * TOKENS.count}
    planned = api.plan(seen, ratio=0.5, method=method)
    expected = planning.plan(folder, planning.evidence(folder, TOKENS), method, 4)
    assert planned.keep == {index: layer.keep for index, layer in expected.plan.layers.items()}
    written = api.write(planned, tmp_path / "smaller")
    theirs = tiny.load(planning.write(expected, tmp_path / "expected"))
    assert_close(tiny.load(written)(TOKENS.input_ids).logits, theirs(TOKENS.input_ids).logits, rtol=1e-4, atol=1e-4)
    assert json.loads((written / "winnow.json").read_text())["settings"]["method"] == method
    assert torch.equal(model(TOKENS.input_ids).logits, before)


def test_a_dataset_spec_and_a_refit_give_the_workflows_checkpoint(checkpoint, tmp_path):
    project, model = Project(tmp_path, checkpoint("glm")), tiny.load(checkpoint("glm"))
    project.make("write_checkpoint", method="reconstruct+refit", ratio=0.5)
    (expected,) = project.results.glob("checkpoints/*")
    seen = api.observe(model, f"{tmp_path / 'a.jsonl'}:6", seq_len=64, decontaminate=[])
    written = api.write(api.plan(seen, ratio=0.5, method="reconstruct+refit"), tmp_path / "smaller")
    assert_close(tiny.stored_tensors(written), tiny.stored_tensors(expected), rtol=1e-4, atol=1e-5)
    records = [json.loads((folder / "winnow.json").read_text()) for folder in (written, expected)]
    assert records[0]["refit"]["fitting_tokens"] == records[1]["refit"]["fitting_tokens"] == 5 * 64
    assert any(layer["ridge"] for layer in records[0]["refit"]["layers"].values())


def test_bad_calls_are_named_and_lose_nothing(checkpoint, tmp_path):
    model = tiny.load(checkpoint("granite"))
    seen = api.observe(model, [{"input_ids": TOKENS.input_ids}])
    (tmp_path / "mine").touch()
    for call, message in [
        (lambda: api.observe(model, []), "at least one"),
        (lambda: api.plan(seen, ratio=25), "write 0.25"),
        (lambda: api.observe("a/name", BATCHES), "model has the type str"),
        (lambda: api.observe(model, BATCHES[0]), "batches has the type dict"),
        (lambda: api.observe(model, ["some text"]), r"batches\[0\] has no tensor"),
        (lambda: api.observe(model, [{"input_ids": [[3, 4]]}]), "return_tensors"),
        (lambda: api.observe(model, [{"input_ids": TOKENS.input_ids + 999}]), "outside the model's vocabulary"),
        (lambda: api.observe(model, [BATCHES[0] | {"attention_mask": torch.ones(1, 1)}]), "attention_mask must"),
        (lambda: api.observe(model, BATCHES, seq_len=8), "seq_len applies only to a dataset spec"),
        (lambda: api.observe(model, BATCHES, probe_tokens=0), "probe_tokens=0"),
        (lambda: api.observe(model, BATCHES, seed=-1), "seed=-1"),
        (lambda: api.observe(model, "absent.jsonl:4"), "no such file"),
        (lambda: api.observe(model, "python-stdlib"), r"name\[subset\]"),
        (lambda: api.observe(model, "self-generated:2", seq_len=32), "a second time"),
        (lambda: api.plan(model), "Give what `observe` returned"),
        (lambda: api.plan(seen, ratio=[0.25, 0.5]), "takes one of each"),
        (lambda: api.plan(seen, method=None), "method=None"),
        (lambda: api.plan(seen, method="reap+refit", refit_tokens=20), "Raise it to 32"),
        (lambda: api.write(seen, tmp_path / "new"), "Give what `plan` returned"),
        (lambda: api.write(api.plan(seen), None), "folder has the type NoneType"),
        (lambda: api.plan(seen, protct="super"), "protct is no option"),
        (lambda: api.write(api.plan(seen), tmp_path), "not empty"),
    ]:
        with pytest.raises(api.WinnowError, match=message):
            call()
    assert (tmp_path / "mine").exists()


def test_a_plan_takes_the_observations_seed(checkpoint, tmp_path):
    project, model = Project(tmp_path, checkpoint("granite")), tiny.load(checkpoint("granite"))
    project.make("write_checkpoint", method="random", ratio=0.5, seed=1)
    (expected,) = project.results.glob("checkpoints/*/winnow.json")
    keep = {int(index): layer["keep"] for index, layer in json.loads(expected.read_text())["plan"]["layers"].items()}
    seen = api.observe(model, BATCHES, seed=1)
    assert api.plan(seen, 0.5, "random").keep == keep != api.plan(seen, 0.5, "random", seed=42).keep


def test_the_default_method_is_the_workflows(checkpoint, tmp_path):
    written = api.write(api.plan(api.observe(tiny.load(checkpoint("granite")), BATCHES)), tmp_path / "smaller")
    record = json.loads((written / "winnow.json").read_text())
    assert record["settings"]["method"] == "reconstruct+refit" and record["refit"]["layers"]


@pytest.mark.parametrize("columns", ["text=body", {"text": "body"}, "{rows}"])
def test_no_local_path_reaches_the_card(checkpoint, tmp_path, columns):
    (private := tmp_path / "private").mkdir()
    model, rows = tiny.copy(checkpoint("granite"), private / "model"), private / "rows.jsonl"
    rows.write_text("".join(json.dumps({"body": f"Row {number} " * 20}) + "\n" for number in range(20)))
    (private / "own.jinja").write_text(tiny.TEMPLATE)
    (private / RELEASES["humaneval"].file_names[0]).touch()
    options = {"benchmark_data": private, "chat_template": private / "own.jinja", "decontaminate": [], "seq_len": 32}
    columns = {str(rows): {"text": "body"}} if columns == "{rows}" else columns
    seen = api.observe(tiny.load(model), f"{rows}:4", columns=columns, **options)
    card = (api.write(api.plan(seen, method="reap"), tmp_path / "smaller") / "README.md").read_text()
    assert "private" not in card and all(word in card for word in ("rows.jsonl:4", '"body"', "own.jinja"))


def test_weights_that_differ_from_the_files_are_refused(any_checkpoint):
    model = tiny.load(any_checkpoint).bfloat16().float()
    assert api.observe(model, BATCHES).routed_tokens
    for part in ("q_proj.weight", "experts.down_proj"):
        name, weight = next(entry for entry in model.named_parameters() if entry[0].endswith(part))
        weight.data[-1] *= 2
        with pytest.raises(api.WinnowError, match=f"{name} is not the one in .*save_pretrained"):
            api.observe(model, BATCHES)
        weight.data[-1] /= 2
    model.peft_config = {"default": "a LoRA"}
    with pytest.raises(api.WinnowError, match=r"adapter.*merge_and_unload"):
        api.observe(model, BATCHES)


def test_the_default_method_does_without_a_refit_that_the_data_rules_out(checkpoint):
    seen = api.observe(tiny.load(checkpoint("granite")), [{"input_ids": torch.arange(3, 40)[None]}])
    with pytest.warns(UserWarning, match="The method is reconstruct, since .*two sequences"):
        assert api.plan(seen).keep == api.plan(seen, method="reconstruct").keep
    with pytest.raises(api.WinnowError, match="two sequences"):
        api.plan(seen, method="reconstruct+refit")
