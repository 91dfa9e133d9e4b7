import json

import pytest
import torch
from torch.testing import assert_close

from winnow import api

import planning
import tiny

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
    assert planned.keep == {index: own.keep for index, own in expected.plan.layers.items()}
    written = api.write(planned, tmp_path / "smaller")
    theirs = tiny.load(planning.write(expected, tmp_path / "expected"))
    assert_close(tiny.load(written)(TOKENS.input_ids).logits, theirs(TOKENS.input_ids).logits, rtol=1e-4, atol=1e-4)
    assert json.loads((written / "winnow.json").read_text())["settings"]["method"] == method
    assert torch.equal(model(TOKENS.input_ids).logits, before)


def test_bad_calls_are_named_and_lose_nothing(checkpoint, tmp_path):
    model = tiny.load(checkpoint("granite"))
    seen = api.observe(model, [{"input_ids": TOKENS.input_ids}])
    (tmp_path / "mine").touch()
    for call, message in [
        (lambda: api.observe(model, []), "at least one"),
        (lambda: api.plan(seen, ratio=25), "write 0.25"),
        (lambda: api.plan(seen, method="reap+refit"), "needs the workflow"),
        (lambda: api.plan(seen, protct="super"), "protct is no option"),
        (lambda: api.write(api.plan(seen), tmp_path), "not empty"),
    ]:
        with pytest.raises(api.WinnowError, match=message):
            call()
    assert (tmp_path / "mine").exists()
