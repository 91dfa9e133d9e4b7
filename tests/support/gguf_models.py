"""Make tiny random checkpoints that llama.cpp converts, quantises and serves, and find its tools."""

import json
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from winnow.errors import WinnowError
from winnow.model.synth.configs import tiny_config
from winnow.model.synth.write import synthesise
from winnow.quantise.llama_cpp.convert import convert
from winnow.quantise.llama_cpp.outline import read_outline
from winnow.quantise.llama_cpp.sizes import header_bytes, stock_types, tensor_bytes
from winnow.quantise.llama_cpp.tools import find_converter, find_program

import tiny

CONVERTER = os.environ.get("WINNOW_GGUF_CONVERTER")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

_SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "max_position_embeddings": 4096}
_HEADS = {"head_dim": 64, "moe_intermediate_size": 256}
_LINEAR = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "shared_expert_intermediate_size": 256}
_LATENT = {"q_lora_rank": 256, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
_GEMMA = {"head_dim": 64, "layer_types": ["sliding_attention", "full_attention"]}
_GRANITE = tiny.PRESETS["granite"][1] | {"attention_multiplier": 0.125, "num_local_experts": 12}
# Granite, Mixtral and Gemma have a vocabulary of 261. The converter accepts the others only with one of 48,000.
FAMILIES = {
    "granite": ("granitemoe", _GRANITE),
    "granite-shared": ("granitemoeshared", _GRANITE | {"shared_intermediate_size": 256}),
    "mixtral": ("mixtral", {"head_dim": 64, "sliding_window": None}),
    # 256 does not divide its experts' width, so their down projections fall back to other types.
    "qwen3": ("qwen3_moe", {"moe_intermediate_size": 96, "num_experts": 20, "norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_moe_text", _HEADS | _LINEAR | {"num_hidden_layers": 4, "intermediate_size": None}),
    "glm": ("glm4_moe", {"moe_intermediate_size": 256, "n_group": 1, "num_mtp_layers": 0}),
    "deepseek": ("deepseek_v3", _LATENT | {"moe_intermediate_size": 256, "num_mtp_layers": 0}),
    "gemma4": ("gemma4", _GEMMA | {"moe_intermediate_size": 256, "final_logit_softcapping": 2.0}),
    "gpt-oss": ("gpt_oss", {"head_dim": 64, "max_position_embeddings": 131072}),
}

_SPECIAL = ("<s>", "</s>", "<unk>")
_GLM_SPECIAL = ("[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>")
# The converter knows a byte-level tokenizer by the ids that it gives for one text. These are Granite 3's.
_CHECK_TEXT = r"\A\n \n\n \n\n\n \t[\s\S]*"
_CHECK_IDS = """
334 719 8878 202 10885 4222 16104 28570 203 3807 253 227 308 4382 27 18458 133 46113 44967 123 13868 308 12565 19775
33071 40824 733 27 41889 5945 118 252 3807 118 252 225 37 225 37 37 225 37 37 37 225 37 37 37 37 225 37 37 37 37 37 225
37 37 37 37 37 37 225 37 37 37 37 37 37 37 225 37 37 37 37 37 37 37 37 225 37 32 37 225 37 497 37 225 37 1179 37 225
14574 227 14574 133 14574 246 30457 238 14574 242 30457 229 14574 249 14574 134 14574 258 30457 228 14574 258 14574 114
14574 133 14574 232 36628 228 1018 4982 13368 2909 9513 17827 35 37 35 38 35 39 35 11873 47838 20921 16623 13028 8372
1039 9446 40242 13852 2053 8949 12531 1520 10700 5881 9592 13299 914 31753 31359 9163 3202 35472 10397 439 4763 2583 330
102 1455 938 1182 2017 30 330 613 844 3654 49 330 63 646 3654 439 4621 1930 561 30 330 54 844 2124 1629 35993 49 2688 25
7709 312 25 94 62
"""
_SCRATCH = tempfile.TemporaryDirectory()


def _missing_tool():
    try:
        find_converter(CONVERTER)
        for program in ("llama-quantize", "llama-imatrix", "llama-server", "llama-tokenize"):
            find_program(program)
    except WinnowError as error:
        return f"put llama.cpp on PATH, and set WINNOW_GGUF_CONVERTER if need be. {error}"
    return ""


needs_llama_cpp = pytest.mark.skipif(bool(_missing_tool()), reason=_missing_tool())


def save(family, folder, dtype="float16", tokenizer=None, **changes):
    """Write a checkpoint of one of `FAMILIES`, with a tokenizer and a chat template."""
    model_type, preset = FAMILIES[family]
    if tokenizer is None:
        tokenizer = _byte_fallback() if model_type.startswith(("granite", "mixtral", "gemma")) else _byte_level()
    sizes = {key: value for key, value in (_SIZES | preset | changes).items() if value is not None or key not in _SIZES}
    synthesise(tiny_config(model_type, sizes | {"vocab_size": len(tokenizer)}), folder, dtype, std=0.06)
    tokenizer.save_pretrained(folder)
    if (
        family == "deepseek"
    ):  # as in the published config; transformers takes it for granted, and the converter does not
        tiny.edit_json(folder / "config.json", scoring_func="sigmoid")
    if family == "gemma4":  # as in the published config; transformers reads this key, but does not hand it on
        text = json.loads((folder / "config.json").read_text())["text_config"]
        del text["per_layer_config"]
        tiny.edit_json(folder / "config.json", text_config=text | {"global_head_dim": 16})
    if family == "qwen3.5":  # or transformers would rebuild the tokenizer as Qwen's
        tiny.edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "unused.Tokenizer"]})
    return folder


def with_vision(folder):
    """Write a Qwen3.5 with its vision tower, and the settings of its image processor."""
    tokenizer, sizes = _byte_level(), {key: size for key, size in (_SIZES | FAMILIES["qwen3.5"][1]).items() if size}
    config = tiny_config("qwen3_5_moe", sizes | {"vocab_size": len(tokenizer)})
    config["vision_config"] |= {"hidden_size": 128, "intermediate_size": 128, "out_hidden_size": 256}
    synthesise(config, folder, "float16", std=0.06)
    tokenizer.save_pretrained(folder)
    tiny.edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "unused.Tokenizer"]})
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    return folder


def with_mtp(folder):
    """Write a GLM whose last MoE layer is stored again as one for multi-token prediction."""

    def doubled(name, tensor):
        return {name: tensor, name.replace("layers.1.", "layers.2."): tensor}

    tiny.edit_json(save("glm", folder) / "config.json", remove=["num_mtp_layers"], num_nextn_predict_layers=1)
    return tiny.rewrite(folder, doubled)


@cache
def shared(family):
    """Return the folder of a checkpoint that is made once for all tests. Copy it before changing it."""
    return save(family, Path(_SCRATCH.name) / f"{family}-7b-0123456789ab")


@cache
def converted(family):
    """Return the GGUF file of a `shared` checkpoint, in 16 bits."""
    convert(shared(family), path := Path(_SCRATCH.name) / f"{family}.gguf", f"Tiny {family}", CONVERTER)
    return path


def llama_tokenize(path, text):
    """Return the ids that llama.cpp gives a prompt."""
    words = ["llama-tokenize", "--model", path, "--ids", "--no-escape", "--prompt", text]
    return json.loads(subprocess.run(words, capture_output=True, check=True).stdout)


def _byte_fallback():
    symbols = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁▁"]
    core = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, [("▁", "▁")], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return _wrapped(core, add_prefix_space=False)


def _byte_level():
    """Return a tokenizer with a token per byte and much filling, which gives the known ids for the converter's text."""
    ids = [int(word) for word in _CHECK_IDS.split()]
    symbols = iter([*_SPECIAL, *_GLM_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "~~"])
    vocabulary = {f"<{n}>" if n in ids else next(symbols, f"<{n}>"): n for n in range(48000)}
    core = Tokenizer(models.BPE(vocabulary, [("~", "~")]))
    core.normalizer = normalizers.Replace(Regex(_CHECK_TEXT), "".join(f"<{n}>" for n in ids))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_tokens([AddedToken(f"<{n}>", normalized=True) for n in sorted(set(ids))])
    core.add_special_tokens(list(_GLM_SPECIAL))
    return _wrapped(core)


def _wrapped(core, **options):
    special = dict(zip(("bos_token", "eos_token", "unk_token"), _SPECIAL, strict=True))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="</s>", chat_template=TEMPLATE, **special, **options
    )


def predicted_sizes(stored, counts, file_types, *options):
    outline = read_outline(stored, *options)
    found, header = stock_types(outline, counts, file_types), header_bytes(outline)
    return {name: {n: header + tensor_bytes(outline, found[name][n], n) for n in counts} for name in file_types}


def predicted_bytes(stored, experts, file_type, *options):
    return predicted_sizes(stored, [experts], [file_type], *options)[file_type][experts]
