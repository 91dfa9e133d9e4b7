import json

import pytest
import torch
from torch.testing import assert_close

from winnow import api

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
