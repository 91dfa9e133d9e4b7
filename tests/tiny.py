"""Tiny random models of the real transformers classes, and data to go with them."""

import json
import random
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from winnow.data.tokens import Tokens
from winnow.models.compute import Compute
from winnow.models.runner import LayerRunner
from winnow.models.weights import Weights

VOCABULARY = 259
BOS, EOS = 0, 1
TEMPLATE = (
    "{{ bos_token }}{{ strftime_now('%Y') }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
_GLM = {
    "n_routed_experts": 8,
    "moe_intermediate_size": 16,
    "head_dim": 8,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
PRESETS = {
    "granite": (
        "granitemoe",
        {
            "num_local_experts": 8,
            "tie_word_embeddings": True,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "logits_scaling": 2.0,
        },
    ),
    # The stream is as wide as there are experts, so no axis can be told by its size.
    "mixtral": ("mixtral", {"num_local_experts": 8, "hidden_size": 8, "sliding_window": 6}),
    "qwen3": ("qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 16, "mlp_only_layers": [1]}),
    "glm": ("glm4_moe", _GLM),
    "glm-grouped": ("glm4_moe", {**_GLM, "n_group": 2, "topk_group": 1}),
}
FAVOURED_EXPERT = 5  # GLM's selection bias sends every token to it


def tokenizer(template=TEMPLATE):
    """One token per byte. Like Llama's, it adds BOS, and its padding is EOS."""
    symbols = ["<s>", "</s>", "<unused>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def build(name, dtype=torch.float32, favoured_bias=10, **changes):
    model_type, own = PRESETS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_COMMON | own | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for tensor_name, tensor in model.state_dict().items():
        if tensor_name.endswith("e_score_correction_bias"):
            tensor.uniform_(-0.2, 0.2)[FAVOURED_EXPERT] = favoured_bias
        elif tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
    return model


def save(name, folder, dtype=torch.float32, original_format=True, **changes):
    shard_size = "1GB" if name == "granite" else "40KB"
    build(name, dtype, **changes).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=original_format
    )
    tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, remove=(), **changes):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(content | changes))


def copy(folder, target):
    return shutil.copytree(folder, target)


def stored_tensors(folder):
    return {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}


def add_shard(folder, name, tensors):
    save_file(tensors, folder / name, {"format": "pt"})
    index = folder / "model.safetensors.index.json"
    edit_json(index, weight_map=json.loads(index.read_text())["weight_map"] | dict.fromkeys(tensors, name))


def load(folder):
    """In stock transformers, with the experts' plain reference code."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.requires_grad_(False)


def moe_blocks(model):
    """By decoder layer index: the router and the experts."""
    blocks = {i: getattr(layer, "mlp", None) or layer.block_sparse_moe for i, layer in enumerate(model.model.layers)}
    return {
        index: (getattr(block, "gate", None) or block.router, block.experts)
        for index, block in blocks.items()
        if hasattr(block, "experts")
    }


def compute(batch_tokens=64, memory_bytes=10**9, dtype=torch.float32):
    return Compute(torch.device("cpu"), dtype, batch_tokens, memory_bytes)


def runner(folder, **machine):
    return LayerRunner(Weights(folder), compute(**machine))


def tokens(lengths, width=None, seed=0):
    """Random sequences that hold the padding id as a real token too."""
    generator = random.Random(seed)
    sequences = [[generator.choice([EOS, *range(3, 60)]) for _ in range(length)] for length in lengths]
    return Tokens.padded(sequences, width or max(lengths), EOS)


def write_rows(path, count=60, seed=0):
    generator = random.Random(seed)

    def words():
        return " ".join(generator.choice(["sift", "grain", "chaff", "wind", "toss"]) for _ in range(4))

    rows = [{"instruction": f"{seed}.{number} {words()}", "output": words()} for number in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
