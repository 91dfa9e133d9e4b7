"""DeepSeek-V4's hash-routed layers get a table that names only survivors, and its checkpoints' formats are read."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from winnow.errors import WinnowError
from winnow.model.checkpoint.weights import Weights
from winnow.prune.checkpoint.apply import smaller_table
from winnow.prune.checkpoint.plan import LayerPlan
from winnow.prune.methods.catalog import check_method

import conformance
import planning
import tiny
from project import Project

HASH_LAYERS = (0, 1)


@pytest.fixture(scope="module")
def source():
    return tiny.shared("deepseek_v4")


@pytest.fixture(scope="module")
def layers(source):
    return planning.evidence(source, conformance.TOKENS)


def tables(folder):
    return [tiny.load(folder).model.layers[layer].mlp.gate.tid2eid for layer in HASH_LAYERS]


@given(st.integers(1, 6), st.integers(0, 6), st.randoms(use_true_random=True))
def test_a_row_keeps_its_survivors_in_place_and_names_none_twice(top_k, spare, random):
    experts, keep = 12, sorted(random.sample(range(12), top_k + spare))
    rows = [random.sample(range(experts), top_k) for _ in range(30)]
    plan = LayerPlan(keep=keep, substitutes={e: random.sample(keep, top_k) for e in range(experts) if e not in keep})
    table = smaller_table(torch.tensor(rows, dtype=torch.int32), plan, experts)
    assert table.dtype == torch.int32
    for row, new in zip(rows, table.tolist(), strict=True):
        assert len(set(new)) == top_k and min(new) >= 0
        assert all(keep[now] == before for before, now in zip(row, new, strict=True) if before in keep)
        assert [keep[expert] for expert in new] == conformance.redirected(row, plan)


def test_tokens_whose_experts_all_stay_get_the_originals_output(source, layers, tmp_path):
    planned = planning.plan(source, layers, "reap", 5)
    original, pruned = tiny.load(source), tiny.load(planning.write(planned, tmp_path / "pruned"))
    ids = torch.arange(original.config.vocab_size)[None]
    hidden = torch.randn(*ids.shape, 32, generator=torch.Generator().manual_seed(0))
    for layer in HASH_LAYERS:
        before, after = (model.model.layers[layer].mlp for model in (original, pruned))
        stays = torch.isin(before.gate.tid2eid, torch.tensor(planned.plan.layers[layer].keep)).all(1)
        is_same = torch.isclose(after(hidden, ids), before(hidden, ids), atol=1e-6).all(-1)[0]
        assert stays.any() and not stays.all()
        assert torch.equal(is_same, stays)


def test_substitutes_are_the_survivors_with_the_nearest_mean_output(source, layers):
    model, plan = tiny.load(source), planning.plan(source, layers, "reap", 5).plan
    with conformance.recording(model) as seen:
        model(**vars(conformance.TOKENS), use_cache=False)
    experts, call = next(iter(seen.items()))

    def mean(expert):
        inputs = call["inputs"][(call["ids"] == expert).any(1)]
        return experts(inputs, torch.full((len(inputs), 1), expert), torch.ones(len(inputs), 1)).mean(0)

    keep = plan.layers[0].keep
    nearest = {e: sorted(keep, key=lambda s: (mean(s) - mean(e)).norm())[:2] for e in range(8) if e not in keep}
    assert plan.layers[0].substitutes == nearest
    assert plan.layers[2].substitutes is None


def test_a_merge_sends_tokens_to_their_experts_group(source, layers, tmp_path):
    plan = planning.plan(source, layers, "hc_smoe", 5).plan.layers[0]
    anchors = {member: anchor for anchor, group in zip(plan.keep, plan.groups, strict=True) for member in group}
    assert {expert: found[0] for expert, found in plan.substitutes.items()} == {
        member: anchor for member, anchor in anchors.items() if member != anchor
    }
    with_router = planning.write(planning.plan(source, layers, "hc_smoe", 5, keep_router=True), tmp_path / "merged")
    assert_close(tables(with_router), tables(source))


def test_a_method_that_needs_a_next_choice_and_a_table_of_another_model_are_refused(source, tmp_path):
    with pytest.raises(WinnowError, match=r"method=reconstruct .* hash-routed"):
        check_method(tiny.weights(source).layout, "reconstruct")
    folder = tiny.rewrite(tiny.copy(source, tmp_path / "model"), lambda n, t: {n: t + 1 if "tid2eid" in n else t})
    with pytest.raises(WinnowError, match=r"tid2eid in .* names experts from 1 to 8"):
        planning.evidence(folder, conformance.TOKENS)


def save_as_published(folder, expert_dtype):
    """Save a model with DeepSeek's names and formats, and one layer for multi-token prediction."""
    tiny.synthetic("deepseek_v4", folder, moe_intermediate_size=32)
    generator = torch.Generator().manual_seed(0)

    def draw(shape, least, most, dtype):
        return torch.randint(least, most, shape, dtype=torch.uint8, generator=generator).view(dtype)

    def change(name, tensor):
        name = name.removeprefix("model.").replace("embed_tokens.", "embed.").replace("hc_head.hc", "hc_head")
        stored, scale = {name: tensor}, name.removesuffix("weight") + "scale"
        if ".experts." in name and expert_dtype == "fp4":
            stored[name] = draw((len(tensor), tensor.shape[1] // 2), 0, 256, torch.int8)
            stored[scale] = draw((len(tensor), tensor.shape[1] // 32), 122, 125, torch.float8_e8m0fnu)
        elif "experts." in name or name.endswith(("wq_a.weight", "wo_b.weight")):
            stored[name] = (tensor * 64).to(torch.float8_e4m3fn)
            stored[scale] = draw((len(tensor) // 16, tensor.shape[1] // 16), 120, 123, torch.float8_e8m0fnu)
        in_mtp = {n.replace("layers.3.", "mtp.0."): t for n, t in stored.items() if n.startswith("layers.3.")}
        return stored | in_mtp

    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [16, 16]}
    changes = {"expert_dtype": expert_dtype, "num_hash_layers": 2}
    config = json.loads((folder / "config.json").read_text())
    kinds = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    changes["compress_ratios"] = [*map(kinds.get, config["layer_types"]), 0]
    tiny.edit_json(folder / "config.json", ("layer_types", "mlp_layer_types"), quantization_config=settings, **changes)
    return tiny.rewrite(folder, change)


def load_published(folder):
    """Load the model with transformers' decoding of its formats."""
    tensors, config = tiny.stored_tensors(folder), json.loads((folder / "config.json").read_text())
    for scale in [name for name in tensors if name.endswith(".scale")]:
        name = scale.removesuffix("scale") + "weight"
        tensors[name] = Fp8Dequantize(None)._dequantize_one(tensors[name], tensors.pop(scale), torch.float32)
    model_class = type(tiny.weights(tiny.shared("deepseek_v4")).architecture.model)
    config = model_class.config_class.from_dict({k: v for k, v in config.items() if k != "quantization_config"})
    return tiny.load(None, model_class, config=config, state_dict=tensors)


@pytest.mark.parametrize("expert_dtype", ["fp4", tiny.slow("fp8")])
def test_a_published_checkpoint_is_pruned_bit_for_bit(tmp_path, expert_dtype):
    source = save_as_published(tmp_path / "source", expert_dtype)
    layers = planning.evidence(source, conformance.TOKENS)
    check = conformance.check if expert_dtype == "fp8" else conformance.check_pruning
    check(source, layers, tmp_path, load_published)
    before, after = tiny.stored_tensors(source), tiny.stored_tensors(tmp_path / "pruned")
    planned = planning.plan(source, layers, "reap", 6)
    for start, plan in (("layers.0", planned.plan.layers[0]), ("mtp.0", planned.plan.mtp_layers[4])):
        for part in ("w1.weight", "w2.scale"):
            old, new = before[f"{start}.ffn.experts.{plan.keep[5]}.{part}"], after[f"{start}.ffn.experts.5.{part}"]
            assert old.dtype == new.dtype and torch.equal(old.view(torch.uint8), new.view(torch.uint8))
    assert ("merge" in planned.source.layout.unable) == (expert_dtype == "fp4")

    plan = planned.plan.model_copy(update={"mtp": "drop", "mtp_layers": {}})
    dropped = Weights(planning.write(replace(planned, plan=plan), tmp_path / "dropped"))
    assert dropped.config["compress_ratios"] == planned.source.config["compress_ratios"][:4]
    assert not dropped.layout.has_mtp


@pytest.mark.slow
def test_the_workflow_prunes_refits_and_quantises_it(source, tmp_path):
    project = Project(tmp_path, source)
    project.make(
        method="[reap,reap+refit]", format="[source,fp8]", ratio=0.5, dataset="a.jsonl:40", heldout="b.jsonl:4"
    )
    rows = project.summary()[1:]
    assert len(rows) == 4 and all(0 < float(row["kl"]) < 10 for row in rows)
    for row in rows:
        table = Weights(project.results / row["checkpoint"]).hash_table(0)
        assert set(table.flatten().tolist()) == {0, 1, 2, 3} and (table[:, 0] != table[:, 1]).all()
