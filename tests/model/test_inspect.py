import pytest
import torch

from winnow.errors import WinnowError
from winnow.model.architecture.derive import Architecture
from winnow.model.architecture.feasibility import kept_experts
from winnow.model.architecture.layout import Routing
from winnow.model.checkpoint.headers import shard_names
from winnow.model.checkpoint.weights import Weights
from winnow.prune.methods.catalog import check_method

import tiny


def test_the_layout_agrees_with_the_loaded_model(any_checkpoint):
    layout, model = Weights(any_checkpoint).layout, tiny.load(any_checkpoint)
    assert layout.moe_layers == list(tiny.moe_blocks(model))
    biases = sum(buffer.numel() for name, buffer in model.named_buffers() if "correction" in name)
    assert (layout.experts, layout.parameters) == (8, model.num_parameters() + biases)


@pytest.mark.parametrize(("experts", "ratio", "kept"), [(8, 0.25, 6), (8, 0.3, 6), (100, 0.29, 71), (8, 0.75, 2)])
def test_a_ratio_is_rounded_down(checkpoint, experts, ratio, kept):
    layout = Weights(checkpoint("granite")).layout.model_copy(update={"experts": experts})
    assert kept_experts(layout, ratio) == kept


@pytest.mark.parametrize(
    ("name", "routing", "ratio", "fault", "nearest"),
    [
        ("granite", Routing(top_k=2), 0.1, "removes none", 0.125),
        ("granite", Routing(top_k=2), 0.9, "each token is routed to 2", 0.75),
        ("glm", Routing(top_k=2, groups=2), 0.125, "can't share equally", 0.25),
        ("glm", Routing(top_k=2, groups=2, top_groups=2), 0.75, "needs two in each", 0.5),
        ("glm", Routing(top_k=3, groups=2), 0.5, "too few for a token", 0.25),
    ],
)
def test_an_infeasible_ratio_names_one_that_works(checkpoint, name, routing, ratio, fault, nearest):
    layout = Weights(checkpoint(name)).layout.model_copy(update={"routing": routing})
    with pytest.raises(WinnowError, match=rf"ratio={ratio} .*{fault}.*ratio={nearest},"):
        kept_experts(layout, ratio)


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ({"model_type": "llama"}, "is dense"),
        ({"model_type": "novel_moe", "num_experts": 4}, "does not know the model_type novel_moe"),
        ({"model_type": "mixtral", "num_local_experts": 8, "num_experts": 4}, "must give one value"),
        ({"model_type": "mixtral", "num_local_experts": "many"}, "can't build .* mixtral config"),
    ],
)
def test_other_models_are_refused_from_their_config(config, fault):
    with pytest.raises(WinnowError, match=fault):
        Architecture(config)


@pytest.mark.parametrize(
    ("groups", "ratio", "multiple_of", "kept"), [(1, 0.3, 8, 88), (1, 0.25, 8, 96), (6, 0.2, 4, 96)]
)
def test_multiple_of_rounds_the_kept_count_down(checkpoint, groups, ratio, multiple_of, kept):
    changes = {"experts": 128 if groups == 1 else 132, "routing": Routing(top_k=2, groups=groups)}
    layout = Weights(checkpoint("granite")).layout.model_copy(update=changes)
    assert kept_experts(layout, ratio, multiple_of) == kept
    with pytest.raises(WinnowError, match=r"multiple_of=256 leaves 0 .* Lower multiple_of"):
        kept_experts(layout, ratio, 256)


def test_a_method_that_the_model_rules_out_is_refused(tmp_path):
    layout = Weights(tiny.synthetic("phimoe", tmp_path)).layout
    check_method(layout, "hc_smoe+refit")
    with pytest.raises(WinnowError, match=r"method=reconstruct\+refit .* its router"):
        check_method(layout, "reconstruct+refit")


@pytest.mark.parametrize("name", ["mlp.gate.bias", "mlp.e_score_correction_bias", "self_attn.sinks"])
def test_a_tensor_that_would_go_uncut_or_unused_is_refused(checkpoint, tmp_path, name):
    folder = tiny.copy(checkpoint("qwen3"), tmp_path / "model")
    for_others = {f"model.layers.0.self_attn.{ending}": torch.ones(1) for ending in ("k_scale", "rotary_emb.inv_freq")}
    tiny.add_shard(folder, "harmless.safetensors", for_others)
    Weights(folder)
    tiny.add_shard(folder, "extra.safetensors", {f"model.layers.0.{name}": torch.zeros(8)})
    with pytest.raises(WinnowError, match=f"{name} is unexpected"):
        Weights(folder)


def test_layers_past_the_configs_last_are_not_all_taken_for_multi_token_prediction(tmp_path):
    folder = tiny.synthetic("mixtral", tmp_path)
    tiny.edit_json(folder / "config.json", num_hidden_layers=2)
    with pytest.raises(WinnowError, match=r"layers\.3\..* is unexpected"):
        Weights(folder)


def test_an_index_counts_if_it_names_the_single_file_beside_others(tmp_path):
    (tmp_path / "model.safetensors").touch()
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"a": "model.safetensors", "b": "mtp.safetensors"}}')
    assert shard_names(tmp_path) == ["model.safetensors", "mtp.safetensors"]
    index.write_text('{"weight_map": {"a": "old.safetensors"}}')
    assert shard_names(tmp_path) == ["model.safetensors"]
    for broken in ("{}", "[]"):
        index.write_text(broken)
        with pytest.raises(WinnowError, match=index.name):
            shard_names(tmp_path)


@pytest.mark.parametrize("name", ["granite", "mixtral"])
@pytest.mark.parametrize("count", [6, 10])
def test_a_config_with_another_count_is_refused(checkpoint, tmp_path, name, count):
    folder = tiny.copy(checkpoint(name), tmp_path / "model")
    tiny.edit_json(folder / "config.json", num_local_experts=count)
    with pytest.raises(WinnowError, match="belongs to these weights"):
        Weights(folder)


@pytest.mark.parametrize("damage", [lambda p: p.unlink(), lambda p: p.write_bytes(p.read_bytes()[:-9])])
def test_a_lost_or_truncated_shard_is_named(checkpoint, tmp_path, damage):
    shard = sorted(tiny.copy(checkpoint("qwen3"), tmp_path / "model").glob("*.safetensors"))[1]
    damage(shard)
    with pytest.raises(WinnowError, match=shard.name):
        Weights(shard.parent)
