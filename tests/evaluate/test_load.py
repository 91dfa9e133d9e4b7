"""Test that transformers alone loads a model that Winnow can't compress, and that a damaged one is refused."""

import pytest
import torch
import transformers

from winnow.errors import ModelFault, Unsupported, WinnowError, naming_model
from winnow.evaluate.inference.load import open_model
from winnow.model.checkpoint.weights import Weights

import tiny

EXPERT = "model.layers.0.mlp.experts.3.up_proj.weight"
IDS = torch.tensor([[5, 6, 7]])


def change_expert(change):
    return lambda folder: tiny.rewrite(
        folder, lambda name, tensor: change(tensor) if name == EXPERT else {name: tensor}
    )


def change_config(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def truncate_a_shard(folder):
    shard = min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-8])


DAMAGE = {
    "missing expert": (change_expert(lambda _: {}), f"{EXPERT} is missing"),
    "wrong shape": (change_expert(lambda tensor: {EXPERT: tensor[1:]}), f"{EXPERT} has the shape"),
    "no scales": (change_expert(lambda tensor: {EXPERT: tensor.to(torch.float8_e4m3fn)}), "with no scales"),
    "too few layers": (change_config(num_hidden_layers=1, mlp_only_layers=[]), "is unexpected"),
    "two counts": (change_config(num_experts=8, num_local_experts=6), "one value for the number of experts"),
    "truncated shard": (truncate_a_shard, "is missing or damaged"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_moe_checkpoint_is_refused_with_its_fault(checkpoint, tmp_path, damage, message):
    folder = tiny.copy(checkpoint("qwen3"), tmp_path / "model")
    damage(folder)
    with pytest.raises(WinnowError, match=message) as caught:
        open_model(folder, trust_remote_code=False)
    assert not isinstance(caught.value, Unsupported)


def test_experts_under_a_config_that_makes_a_dense_model_are_refused(tmp_path):
    # Gemma-4 has a dense block beside its experts, so transformers would miss no tensor.
    folder = tiny.synthetic("gemma4_text", tmp_path, num_hidden_layers=2)
    tiny.edit_json(folder / "config.json", enable_moe_block=False)
    with pytest.raises(ModelFault, match=r"\.experts\..* config\.json describes a dense model") as caught:
        open_model(folder, trust_remote_code=False)
    assert not isinstance(caught.value, Unsupported)


def test_an_moe_architecture_that_cannot_be_compressed_still_runs(tmp_path):
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "kv_channels": 4, "num_key_value_heads": 2}
    stock = transformers.JetMoeForCausalLM(transformers.JetMoeConfig(num_hidden_layers=1, **sizes)).eval()
    stock.save_pretrained(tmp_path)
    with pytest.raises(Unsupported, match=r"^model=.*\(jetmoe\) is not supported"):
        Weights(tmp_path)
    model = open_model(tmp_path, trust_remote_code=False).load(tiny.compute())
    torch.testing.assert_close(model(IDS).logits, stock(IDS).logits)


def test_an_moe_model_in_another_quantisation_is_left_to_transformers_or_the_server(checkpoint, tmp_path):
    folder = tiny.copy(checkpoint("qwen3"), tmp_path / "model")
    settings = {"quant_method": "bitsandbytes"}
    tiny.edit_json(folder / "config.json", quantization_config=settings, max_position_embeddings=77)
    with pytest.raises(Unsupported, match="quantised with bitsandbytes"):
        Weights(folder)
    assert open_model(folder, trust_remote_code=False).context_length == 77


def test_an_moe_model_in_pytorchs_format_runs_unless_it_is_damaged(checkpoint, tmp_path):
    stock, pickled = tiny.load(checkpoint("mixtral")), tmp_path / "pytorch_model.bin"
    stock.config.save_pretrained(tmp_path)
    torch.save(tiny.stored_tensors(checkpoint("mixtral")), pickled)
    model = open_model(tmp_path, trust_remote_code=False).load(tiny.compute())
    torch.testing.assert_close(model(IDS).logits, stock(IDS).logits)
    del model
    for content in (pickled.read_bytes()[:-100], b"", b"version https://git-lfs.github.com/spec/v1"):
        pickled.unlink()
        pickled.write_bytes(content)
        with pytest.raises(WinnowError, match="can't be loaded"):
            open_model(tmp_path, trust_remote_code=False).load(tiny.compute())


@pytest.mark.parametrize("kind", [ModelFault, Unsupported])
def test_a_fault_keeps_its_class_and_names_the_model_once(kind):
    with pytest.raises(kind, match=r"^model=inner: it is broken$"), naming_model("outer"), naming_model("inner"):
        raise kind("it is broken")
