import json
from dataclasses import replace

import pytest
import torch
import transformers

import conformance
import planning
import published
import tiny

# Each of these stores its experts as another family does, so only the slow tests run it.
REPEATS = {"Qwen2-MoE", "Qwen3-Next", "OLMoE", "Granite MoE shared", "Granite MoE hybrid", "GLM-4.5", "DeepSeek-V2"}
# In fused tensors, a stream as wide as there are experts leaves no axis that can be told by its size.
FUSED = {"Qwen3.5-MoE", "Qwen3-VL-MoE", "Granite MoE", "gpt-oss", "Gemma-4", "Llama-4"}


def cases():
    for name, family in published.FAMILIES.items():
        yield pytest.param(family, 40, id=f"{name}, wide", marks=[pytest.mark.slow] if name in REPEATS else [])
        yield pytest.param(family, 8, id=f"{name}, narrow", marks=[] if name in FUSED else [pytest.mark.slow])


def shapes(folder):
    return {name: tuple(tensor.shape) for name, tensor in tiny.stored_tensors(folder).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def loader(family):
    def load(folder):
        """Load the model. transformers ignores multi-token prediction by the real models' layer numbers only."""
        model_class = getattr(transformers, config_of(folder)["architectures"][0])
        options = {"model_type": family.model_type, "experts_implementation": "eager", "output_loading_info": True}
        model, report = model_class.from_pretrained(folder, **options)
        extras = (*family.others, *([family.mtp[0]] if family.mtp else []))
        assert all(name.startswith(extras) for name in report.pop("unexpected_keys"))
        assert not any(report.values()), report
        return model.requires_grad_(False)

    return load


@pytest.mark.parametrize(("family", "width"), list(cases()))
def test_a_published_checkpoint_is_pruned_in_the_same_layout(family, width, tmp_path):
    source = tmp_path / "source"
    starts = published.save(family, source, width)
    layers = planning.evidence(source, conformance.TOKENS)
    (conformance.check if width == 40 else conformance.check_pruning)(source, layers, tmp_path, loader(family))

    expected = {name: shape for name, shape in shapes(source).items() if not published.is_of_experts(name)}
    untouched, before, after = list(expected), tiny.stored_tensors(source), tiny.stored_tensors(tmp_path / "pruned")
    for start, tensors in [*((start, family.tensors) for start in starts), *filter(None, [family.mtp])]:
        expected |= published.expert_shapes(start, tensors, 6, width)
    assert shapes(tmp_path / "pruned") == expected
    assert width == 8 or shapes(tmp_path / "merged") == expected
    assert all(torch.equal(after[name], before[name]) for name in untouched)
    config = config_of(source)
    config.get("text_config", config)[family.count_key] = 6
    assert config_of(tmp_path / "pruned") == config


@pytest.mark.parametrize("name", ["Qwen3-Next", "Qwen3.5-MoE", "ERNIE-4.5", "DeepSeek-V3", "MiniMax-M2", "Nemotron-H"])
def test_dropping_multi_token_prediction_leaves_no_tensor_and_no_declaration(name, tmp_path):
    family, source = published.FAMILIES[name], tmp_path / "source"
    published.save(family, source, 40)
    planned = planning.plan(source, planning.evidence(source, conformance.TOKENS), "reap", 6)
    assert planned.source.layout.has_mtp
    plan = planned.plan.model_copy(update={"mtp": "drop", "mtp_layers": {}})
    dropped = planning.write(replace(planned, plan=plan), tmp_path / "dropped")
    assert not [name for name in shapes(dropped) if "mtp" in name or ".layers.4." in name]
    text = config_of(dropped).get("text_config", config_of(dropped))
    assert not any(text.get(key) for key in family.config if "mtp" in key or "nextn" in key)
    assert tiny.load(dropped).num_parameters() < loader(family)(source).num_parameters()
