"""Settings that name single experts follow a pruning, or are refused if they can't."""

import json

import pytest

from winnow.errors import WinnowError
from winnow.model.checkpoint.expert_entries import changed_settings_files, check_entries, with_survivors

import tiny

SURVIVORS = {0: [0, 2, 3, 4, 6, 7], 1: [1, 2, 3, 5, 6, 7]}


@pytest.fixture
def mixtral():
    return tiny.weights(tiny.shared("mixtral", num_hidden_layers=2)).map


@pytest.mark.parametrize("block", ["block_sparse_moe", "mlp"], ids=["as stored", "as in the class"])
def test_entries_are_renumbered_by_their_layers_plan(block, mixtral):
    def entries(*pairs):
        names = [f"model.layers.{layer}.{block}.experts.{expert}.w2" for layer, expert in pairs]
        return {"ignore": ["lm_head", *names], "quantized_layers": {name: {"quant_algo": "FP8"} for name in names}}

    original = entries((0, 1), (0, 4), (1, 1), (1, 4), (1, 7))
    check_entries(original, "config.json", 8)
    assert with_survivors(original, mixtral, SURVIVORS) == entries((0, 3), (1, 0), (1, 5))


def test_a_list_of_all_experts_for_all_layers_is_shortened(mixtral):
    def entries(count):
        block = [[f"block_sparse_moe.experts.{n}.{matrix}" for n in range(count)] for matrix in ("w1", "w2")]
        return {"modules_in_block_to_quantize": [["self_attn.o_proj"], *block]}

    check_entries(entries(8), "config.json", 8)
    assert with_survivors(entries(8), mixtral, SURVIVORS) == entries(6)
    with pytest.raises(WinnowError, match=r"singles out block_sparse_moe\.experts\.0\.w1 in all layers"):
        check_entries(entries(7), "config.json", 8)


@pytest.mark.parametrize(
    "pattern",
    [r"re:.*experts\.3\.", r"re:.*experts\.(1|2)\.", "re:.*experts.[0-3].w1", "*.experts.5*", r"-:mlp\.experts\.3\.w1"],
)
def test_a_pattern_that_picks_some_experts_is_refused(pattern):
    for settings in ({"ignore": [pattern]}, {"dynamic": {pattern: {}}}):
        with pytest.raises(WinnowError, match="picks experts by the pattern"):
            check_entries({"quantization_config": settings}, "config.json", 8)


def test_patterns_for_all_experts_stay(mixtral):
    settings = {"targets": [r"re:.*experts\.\d+\.w1", r"re:.*experts\.[0-9]+\.w1", "*.experts.*", "*shared_experts.0*"]}
    check_entries(settings, "config.json", 8)
    assert with_survivors(settings, mixtral, SURVIVORS) == settings


def test_only_the_settings_files_that_name_experts_change(mixtral, tmp_path):
    def excluding(expert):
        return {"quantization": {"exclude_modules": [f"model.layers.0.block_sparse_moe.experts.{expert}.w1"]}}

    (tmp_path / "hf_quant_config.json").write_text(json.dumps(excluding(6)))
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4}))
    changed = changed_settings_files(tmp_path, mixtral, SURVIVORS)
    assert {name: json.loads(text) for name, text in changed.items()} == {"hf_quant_config.json": excluding(4)}
