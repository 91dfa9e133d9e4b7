import json
import resource
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from winnow.errors import WinnowError
from winnow.model.checkpoint.weights import Weights
from winnow.prune.checkpoint import write
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.plan import LayerPlan, Plan
from winnow.prune.methods.planner import plan_unobserved_layer
from winnow.report.card import write_card
from winnow.store.files import write_record

import reference
import tiny

KEEP = {0: [0, 2, 3, 4, 5, 7], 1: [1, 2, 3, 4, 6, 7], 2: [0, 1, 3, 5, 6, 7]}
RECORD = {"settings": {"model": "org/base", "revision": "abc"}}


def prune(source, folder, **mtp):
    weights = Weights(source)
    layers = {index: LayerPlan(keep=KEEP[index]) for index in weights.layout.moe_layers}
    planned = PlannedExperts(weights, Plan(experts=6, layers=layers, **mtp))
    write.write_checkpoint(planned, folder, RECORD, finish=lambda draft: write_card(draft, source, weights.layout))
    return folder


def assert_equals_barred_original(source, pruned):
    original, ids = tiny.load(source), tiny.tokens([7, 7, 7]).input_ids
    unbarred = original(ids).logits
    for index, (router, _) in tiny.moe_blocks(original).items():
        reference.bar_experts(router, KEEP[index])
    logits = tiny.load(pruned)(ids).logits
    assert_close(logits, original(ids).logits, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(logits, unbarred, atol=1e-3)


def test_the_pruned_model_is_the_original_with_the_removed_experts_barred(any_checkpoint, tmp_path):
    assert_equals_barred_original(any_checkpoint, prune(any_checkpoint, tmp_path / "pruned"))


@pytest.mark.parametrize("name", ["granite", "mixtral", "qwen3"])
def test_a_source_in_transformers_in_memory_layout_keeps_it(name, checkpoint, tmp_path):
    source = tmp_path / "source"
    tiny.load(checkpoint(name)).save_pretrained(source, save_original_format=False)
    pruned = prune(source, tmp_path / "pruned")
    assert_equals_barred_original(source, pruned)
    assert set(tiny.stored_tensors(pruned)) == set(tiny.stored_tensors(source))


def test_only_the_experts_and_their_count_change(tmp_path):
    source = tiny.save("qwen3", tmp_path / "source", "bfloat16")
    tiny.edit_json(source / "config.json", num_experts=8, num_local_experts=8, unrelated=8)
    (source / "README.md").write_text("---\nlicense: mit\n---\nScores 99%.")
    (source / "generation_config.json").write_text('{"top_k":  8}')
    (source / "original").mkdir()
    for name in ("LICENSE", "original/params.txt", "consolidated.safetensors.part", "model.gguf"):
        (source / name).write_text(name)
    pruned = prune(source, tmp_path / "pruned")

    config, new_config = (json.loads((folder / "config.json").read_text()) for folder in (source, pruned))
    assert list(new_config.items()) == list((config | {"num_experts": 6, "num_local_experts": 6}).items())
    before, after = tiny.stored_tensors(source), tiny.stored_tensors(pruned)
    assert {tensor.dtype for tensor in after.values()} == {torch.bfloat16}
    assert all(torch.equal(after[name], before[name]) for name in before if ".mlp." not in name)
    expert = "model.layers.0.mlp.experts.{}.up_proj.weight"
    assert torch.equal(after[expert.format(5)], before[expert.format(7)])
    for name in ("LICENSE", "tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (pruned / name).read_bytes() == (source / name).read_bytes()
    assert not [*pruned.glob("original"), *pruned.glob("consolidated*"), *pruned.glob("*.gguf")]
    index = json.loads((pruned / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"]) == set(after)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in after.values())
    card = (pruned / "README.md").read_text()
    assert "license: mit" in card and "base_model: org/base" in card and "99%" not in card
    assert len({path.stat().st_mode for path in pruned.iterdir()}) == 1


@pytest.mark.parametrize(("experts", "has_note", "has_remedy"), [(4, False, False), (6, True, True), (10, True, False)])
def test_the_card_claims_only_what_was_checked_and_notes_an_awkward_count(experts, has_note, has_remedy, tmp_path):
    source = Weights(tiny.synthetic("mixtral", tmp_path, num_hidden_layers=1, num_local_experts=10))
    folder, sizes = tmp_path / "smaller", {"parameters": 1, "size_bytes": 4}
    write_record(folder / "winnow.json", RECORD | {"plan": {"experts": experts}, **sizes})
    write_card(folder, tmp_path, source.layout)
    card = (folder / "README.md").read_text()
    assert "names and shapes" in card and "does not run the model in any server" in card and "loads" not in card
    assert ("vLLM" in card, f"divisible by 4, and {experts} is not" in card) == (has_note, has_note)
    assert ("`multiple_of=4`" in card) == has_remedy


def test_a_source_card_that_cannot_be_parsed_is_reported(checkpoint, tmp_path, caplog):
    source = tiny.copy(checkpoint("granite"), tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: [mit\n---\n")
    assert "license" not in (prune(source, tmp_path / "pruned") / "README.md").read_text()
    assert "Add its licence" in caplog.text


@pytest.fixture
def glm_with_mtp(checkpoint, tmp_path):
    """Return a GLM with one more layer after the decoder's, as published. Its experts 1 and 6 are the weakest."""
    folder = tiny.copy(checkpoint("glm"), tmp_path / "source")
    last = {name: tensor for name, tensor in tiny.stored_tensors(folder).items() if ".layers.2." in name}
    mtp = {
        name.replace(".layers.2.", ".layers.3."): tensor * (0.1 if ".experts.1." in name or ".6." in name else 1)
        for name, tensor in last.items()
    }
    tiny.add_shard(folder, "mtp.safetensors", mtp | {"model.layers.3.eh_proj.weight": torch.randn(32, 64)})
    tiny.edit_json(folder / "config.json", remove=["num_mtp_layers"], num_nextn_predict_layers=1)
    return folder


def test_a_multi_token_prediction_layer_is_cut_to_the_new_count(glm_with_mtp, tmp_path):
    weights = Weights(glm_with_mtp)
    assert (weights.layout.moe_layers, weights.layout.mtp_layers) == ([1, 2], [3])
    layer_plan = plan_unobserved_layer(weights, 3, 6)
    assert layer_plan.keep == [0, 2, 3, 4, 5, 7]
    pruned = prune(glm_with_mtp, tmp_path / "pruned", mtp_layers={3: layer_plan})
    before, after = tiny.stored_tensors(glm_with_mtp), tiny.stored_tensors(pruned)
    mtp = "model.layers.3."
    for name in ("mlp.gate.weight", "mlp.gate.e_score_correction_bias"):
        assert torch.equal(after[mtp + name], before[mtp + name][layer_plan.keep])
    assert torch.equal(after[mtp + "mlp.experts.1.up_proj.weight"], before[mtp + "mlp.experts.2.up_proj.weight"])
    assert torch.equal(after[mtp + "eh_proj.weight"], before[mtp + "eh_proj.weight"])
    assert mtp + "mlp.experts.6.up_proj.weight" not in after
    assert json.loads((pruned / "config.json").read_text())["num_nextn_predict_layers"] == 1


def test_a_dropped_multi_token_prediction_layer_leaves_nothing(glm_with_mtp, checkpoint, tmp_path):
    pruned = prune(glm_with_mtp, tmp_path / "pruned", mtp="drop")
    assert json.loads((pruned / "config.json").read_text())["num_nextn_predict_layers"] == 0
    assert not (pruned / "mtp.safetensors").exists()
    assert_equals_barred_original(checkpoint("glm"), pruned)


def test_a_declared_multi_token_prediction_layer_may_be_absent(checkpoint, tmp_path):
    assert tiny.load(checkpoint("glm")).config.num_nextn_predict_layers == 1
    assert Weights(checkpoint("glm")).layout.mtp_layers == []
    assert tiny.load(prune(checkpoint("glm"), tmp_path / "pruned")).config.n_routed_experts == 6


def test_too_little_free_space_is_refused_first(checkpoint, tmp_path, monkeypatch):
    source = checkpoint("granite")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(WinnowError, match=r"pruned needs .* GB, and its disk has 1e-06 GB free"):
        prune(source, tmp_path / "pruned")
    assert not list(tmp_path.iterdir())


def test_a_disk_that_fills_up_leaves_no_checkpoint_and_the_source_whole(checkpoint, tmp_path):
    source, usual = checkpoint("granite"), resource.getrlimit(resource.RLIMIT_FSIZE)
    before = {path: path.read_bytes() for path in source.iterdir()}
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, usual[1]))
    try:
        with pytest.raises(WinnowError, match=r"pruned can't be written .* Free some disk space"):
            prune(source, tmp_path / "pruned")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not list(tmp_path.iterdir())
    assert {path: path.read_bytes() for path in source.iterdir()} == before


def test_a_checkpoint_that_would_not_load_gets_no_name(checkpoint, tmp_path):
    plan = Plan(experts=5, layers={index: LayerPlan(keep=keep) for index, keep in KEEP.items()})
    with pytest.raises(WinnowError, match=r"has the shape \[6, .* with 5 experts"):
        write.write_checkpoint(PlannedExperts(Weights(checkpoint("granite")), plan), tmp_path / "pruned", RECORD)
    assert not list(tmp_path.iterdir())
