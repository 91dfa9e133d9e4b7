import pytest
import torch

from winnow.errors import WinnowError
from winnow.models.families import FAMILIES
from winnow.models.feasibility import kept_experts
from winnow.models.layout import Routing, find_family
from winnow.models.weights import Weights

import tiny


def test_every_family_has_a_tiny_model():
    assert {model_type for model_type, _ in tiny.PRESETS.values()} == set(FAMILIES)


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
        ("glm", Routing(top_k=2, groups=2, top_groups=2), 0.75, "by the best two", 0.5),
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
        ({"model_type": "novel_moe", "num_experts": 4}, "novel_moe.* is not supported"),
        ({"model_type": "mixtral", "quantization_config": {"quant_method": "awq"}}, "quantised"),
    ],
)
def test_other_models_are_refused_from_their_config(config, fault):
    with pytest.raises(WinnowError, match=fault):
        find_family("m", config)


def test_a_tensor_that_would_go_uncut_is_refused(checkpoint, tmp_path):
    folder = tiny.copy(checkpoint("qwen3"), tmp_path / "model")
    tiny.add_shard(folder, "extra.safetensors", {"model.layers.0.mlp.gate.bias": torch.zeros(8)})
    with pytest.raises(WinnowError, match=r"mlp\.gate\.bias is unexpected"):
        Weights(folder)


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
