"""Checkpoints as users and vendors really save them are pruned, in the form that they came in."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

from winnow.errors import WinnowError
from winnow.model.architecture.config import without_mtp
from winnow.model.checkpoint.weights import Weights

import conformance
import planning
import published
import published_formats
import tiny
from project import Project


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def qwen_text_model(folder, prefix, has_tower=False, has_whole_config=True):
    def rename(name, tensor):
        return {name.replace("model.language_model.", prefix): tensor} if has_tower or "visual" not in name else {}

    tiny.rewrite(tiny.copy(tiny.shared("qwen3_5_moe"), folder), rename)
    if not has_whole_config:
        text = config_of(folder)["text_config"] | {"architectures": ["Qwen3_5MoeForCausalLM"]}
        (folder / "config.json").write_text(json.dumps(text))
    return folder


def as_causal_lm(folder):
    return tiny.load(folder, transformers.AutoModelForCausalLM)


@pytest.mark.parametrize(
    ("prefix", "has_tower", "has_whole_config"),
    [
        ("model.", False, True),
        tiny.slow("model.", True, True),
        tiny.slow("model.", False, False),
        tiny.slow("model.language_model.", False, True),
        tiny.slow("model.language_model.", False, False),
    ],
)
def test_qwen3_5_is_taken_with_or_without_its_prefix(tmp_path, prefix, has_tower, has_whole_config):
    source = qwen_text_model(tmp_path / "source", prefix, has_tower, has_whole_config)
    conformance.check_pruning(source, planning.evidence(source, conformance.TOKENS), tmp_path, as_causal_lm)
    before, after = tiny.stored_tensors(source), tiny.stored_tensors(tmp_path / "pruned")
    assert after.keys() == {name for name in before if ".experts.6." not in name and ".experts.7." not in name}


@pytest.mark.slow
def test_the_workflow_takes_qwen3_5_without_its_prefix(tmp_path):
    project = Project(tmp_path, qwen_text_model(tmp_path / "source", "model."))
    project.make(format="[source,fp8]")
    assert [row["experts"] for row in project.summary()] == ["8", "6", "6"]


@pytest.mark.slow
def test_a_class_that_adds_the_prefix_itself_keeps_its_towers():
    weights = tiny.weights(tiny.shared("dots3_note"))
    assert "model.embed_tokens.weight" in weights.headers and weights.architecture.towers


def dropped(source, folder):
    planned = planning.plan(source, planning.evidence(source, conformance.TOKENS), "reap", 6)
    plan = planned.plan.model_copy(update={"mtp": "drop", "mtp_layers": {}})
    return planned, planning.write(replace(planned, plan=plan), folder)


def test_dropping_multi_token_prediction_shortens_step_3_7s_lists(tmp_path):
    source = tiny.copy(tiny.shared("step3p7"), tmp_path / "source")
    lists = {
        "layer_types": ["full_attention", "sliding_attention"] * 3 + ["sliding_attention"],
        "rope_theta": [5e6, 1e4] * 3 + [1e4],
        "partial_rotary_factors": [0.5, 1.0] * 3 + [1.0],
        "swiglu_limits": [0, 0, 0, 7, 0, 0, 0],
        "swiglu_limits_shared": [0, 0, 16, 0, 0, 0, 0],
    }
    text = config_of(source)["text_config"] | lists | {"num_nextn_predict_layers": 3, "moe_layers_enum": "1,2,3"}
    text = {key: text[key] for key in text.keys() - {"rope_parameters", "mlp_layer_types", "per_layer_config"}}
    tiny.edit_json(source / "config.json", text_config=text)
    planned, folder = dropped(source, tmp_path / "dropped")
    changes = {key: values[:4] for key, values in lists.items()} | {"num_nextn_predict_layers": 0}
    assert config_of(folder)["text_config"] == text | changes | {"n_routed_experts": 6}
    models = tiny.load(folder), tiny.load(planning.write(planned, tmp_path / "kept"))
    assert_close(*(model(**vars(conformance.TOKENS)).logits for model in models), rtol=0, atol=0)


def test_dropping_multi_token_prediction_leaves_other_lists_of_that_length():
    config = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1, "eos_token_id": [4, 5, 6], "types": ["a", "b"]}
    assert without_mtp(config, None) == config | {"num_nextn_predict_layers": 0}


@pytest.mark.slow
def test_multi_token_prediction_is_not_dropped_where_the_vision_tower_depends_on_it(tmp_path):
    source = tiny.synthetic("nemotron_h_omni", tmp_path / "source", num_nextn_predict_layers=1)
    with pytest.raises(WinnowError, match=r"mtp=drop: .* would not use vision_final_layernorm"):
        dropped(source, tmp_path / "dropped")


def test_nemotrons_fp8_is_read_although_its_config_does_not_declare_it(tmp_path):
    family = published.FAMILIES["Nemotron-H"]
    published.save(replace(family, mtp=None, others=()), source := tmp_path / "source", 40)
    published_formats.modelopt(source, fp8="", declared=False)
    (source / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}'
    )
    tiny.add_shard(source, "cache.safetensors", {"backbone.layers.2.mixer.k_proj.k_scale": torch.ones(())})
    assert Weights(source).layout.quantisation == "per-tensor FP8"

    def load(folder):
        tensors = tiny.stored_tensors(folder)
        plain = {
            name: tensor.float() * tensors.get(f"{name}_scale", 1)
            for name, tensor in tensors.items()
            if not name.endswith("_scale")
        }
        config = transformers.AutoConfig.from_pretrained(folder)
        return tiny.load(None, transformers.NemotronHForCausalLM, config=config, state_dict=plain)

    conformance.check_pruning(source, planning.evidence(source, conformance.TOKENS), tmp_path, load)
