import subprocess
import sys

import pytest
import torch
from scipy.stats import truncnorm
from transformers import AutoTokenizer

from winnow.cli.synth import main
from winnow.errors import WinnowError

import tiny

WIDE = ["hidden_size=256", "moe_intermediate_size=64"]


@pytest.mark.parametrize("in_subprocess", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_command_writes_a_checkpoint_that_stock_transformers_loads(in_subprocess, tmp_path, capfd):
    arguments = ["qwen3_moe", str(tmp_path / "m"), "num_experts=4", "--shard-gb=5e-5"]
    if in_subprocess:
        subprocess.run([sys.executable, "-m", "winnow", "synth", *arguments], check=True)
    else:
        main(arguments)
    printed = capfd.readouterr().out
    model, tokenizer = tiny.load(tmp_path / "m"), AutoTokenizer.from_pretrained(tmp_path / "m")
    assert model.config.num_experts == 4 and f"{model.num_parameters():,} parameters" in printed
    assert len(list(tmp_path.glob("m/*.safetensors"))) > 2
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "é"}], return_tensors="pt", return_dict=True)
    assert "é" in tokenizer.decode(chat["input_ids"][0]) and model(**chat).logits.isfinite().all()


def test_the_initialisation_is_llama_3s(tmp_path):
    main(["qwen3_moe", str(tmp_path), *WIDE, "--dtype", "float32"])
    model = tiny.load(tmp_path)
    last = model.model.layers[3]
    for tensor, std in [
        (model.model.embed_tokens.weight, 1),
        (model.lm_head.weight, 256**-0.5),
        (last.mlp.experts.gate_up_proj, 0.02),
        (last.mlp.experts.down_proj, 0.02 / 8**0.5),
        (last.self_attn.o_proj.weight, 0.02 / 8**0.5),
        (model.model.layers[0].mlp.experts.down_proj, 0.02 / 2**0.5),
    ]:
        assert float(tensor.std()) == pytest.approx(std * truncnorm.std(-3, 3), rel=0.02)
        assert tensor.abs().max() <= 3.0001 * std
    assert (last.input_layernorm.weight == 1).all()


def test_the_weights_depend_on_the_seed_alone_and_are_drawn_in_float32(tmp_path):
    def tensors(name, *options):
        main(["granitemoehybrid", str(tmp_path / name), *options])
        return tiny.stored_tensors(tmp_path / name)

    precise, rounded = tensors("a", "--dtype=float32"), tensors("b", "--shard-gb=1e-5")
    assert all(torch.equal(tensor.to(rounded[name].dtype), rounded[name]) for name, tensor in precise.items())
    assert not torch.equal(tensors("c", "--seed=1")["model.embed_tokens.weight"], rounded["model.embed_tokens.weight"])


def test_a_real_models_config_gives_its_shape(checkpoint, tmp_path):
    main([str(checkpoint("granite")), str(tmp_path), "num_hidden_layers=1", "rms_norm_eps=1e-3"])
    config = tiny.load(tmp_path).config
    assert (config.num_hidden_layers, config.residual_multiplier, config.rms_norm_eps) == (1, 0.4, 0.001)


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (["qwen9"], "qwen9 is no model_type"),
        (["llama"], "is dense"),
        (["mixtral", "hiden_size=8"], "hiden_size is no setting"),
        (["mixtral", "hidden_size"], "not key=value"),
        (["mixtral", "hidden_size=wide"], "refuses these settings"),
        (["mixtral", "num_experts_per_tok=20"], "mixtral"),
        (["mixtral", "vocab_size=10"], "vocab_size=10"),
        (["mixtral", "intermediate_size=1000000000000"], "Free some disk space"),
    ],
)
def test_bad_arguments_leave_nothing(arguments, fault, tmp_path):
    with pytest.raises(WinnowError, match=fault):
        main([arguments[0], str(tmp_path / "m"), *arguments[1:]])
    assert not list(tmp_path.iterdir())


def test_a_folder_with_files_is_left_alone(tmp_path):
    for name in ("m", "n.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("mine")
    with pytest.raises(WinnowError, match="in the way"):
        main(["mixtral", str(tmp_path / "m")])
    main(["mixtral", str(tmp_path / "n")])
    assert [path.read_text() for path in tmp_path.glob("*/notes.txt")] == ["mine"] * 2
