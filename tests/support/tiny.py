"""Make tiny random models of the real transformers classes, and data to go with them."""

import json
import random
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from winnow.data.tokens import Tokens
from winnow.engine.compute import Compute
from winnow.engine.runner import LayerRunner
from winnow.model.checkpoint.weights import Weights
from winnow.model.synth.configs import tiny_config
from winnow.model.synth.write import EOS, byte_tokenizer, synthesise
from winnow.quantise.formats import find_format
from winnow.run.config.settings import load_settings

TEMPLATE = (
    "{{ bos_token }}{{ strftime_now('%Y') }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
)

_GLM = {"n_group": 1, "routed_scaling_factor": 2.5}
PRESETS = {
    "granite": (
        "granitemoe",
        {
            "tie_word_embeddings": True,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "logits_scaling": 2.0,
        },
    ),
    # The stream is as wide as there are experts, so no axis can be told by its size.
    "mixtral": ("mixtral", {"hidden_size": 8}),
    "qwen3": ("qwen3_moe", {"mlp_only_layers": [1]}),
    "glm": ("glm4_moe", _GLM),
    "glm-grouped": ("glm4_moe", {**_GLM, "n_group": 2, "topk_group": 1}),
}
FAVOURED_EXPERT = 5  # GLM's selection bias sends every token to it


_SCRATCH = tempfile.TemporaryDirectory()


def slow(*values):
    """Return a test's parameters, marked so that only the full suite runs them."""
    return pytest.param(*values, marks=pytest.mark.slow)


def tokenizer(template=TEMPLATE):
    return byte_tokenizer(template)


def synthetic(model_type, folder, dtype="float32", shard_bytes=1e9, **changes):
    """Write a model whose weights are large enough that every expert matters to the logits."""
    synthesise(tiny_config(model_type, changes), folder, dtype, std=0.2, shard_bytes=shard_bytes)
    return folder


def shared(model_type, **changes):
    """Return the folder of a `synthetic` model that is made once for all tests. Copy it before changing it."""
    return _shared(model_type, json.dumps(changes, sort_keys=True))


@cache
def _shared(model_type, changes):
    return synthetic(model_type, Path(tempfile.mkdtemp(dir=_SCRATCH.name)), **json.loads(changes))


def save(name, folder, dtype="float32", favoured_bias=10, **changes):
    model_type, preset = PRESETS[name]
    synthetic(
        model_type, folder, dtype, 1e9 if name == "granite" else 4e4, **{"num_hidden_layers": 3} | preset | changes
    )
    tokenizer().save_pretrained(folder)

    def favour(name, tensor):
        is_bias = name.endswith("e_score_correction_bias")
        return {name: tensor.index_fill(0, torch.tensor(FAVOURED_EXPERT), favoured_bias) if is_bias else tensor}

    return rewrite(folder, favour)


def save_minicpm3(folder, pickled=False):
    """Write a dense model with latent attention. The published one has only PyTorch's format."""
    torch.manual_seed(0)
    widths = {"hidden_size": 32, "intermediate_size": 48, "q_lora_rank": 16, "kv_lora_rank": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
    sizes = {"vocab_size": len(tokenizer()), "num_hidden_layers": 2, "v_head_dim": 8, "initializer_range": 0.5}
    config = transformers.MiniCPM3Config(**widths, **heads, **sizes, scale_emb=1, eos_token_id=EOS)
    model = transformers.MiniCPM3ForCausalLM(config).eval()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if pickled:
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    return model


def rewrite(folder, change):
    """Replace each stored tensor by those that `change` returns for it, by name."""
    weight_map = {}
    for shard in folder.glob("*.safetensors"):
        old = load_file(shard).items()
        tensors = {new: tensor.contiguous().clone() for entry in old for new, tensor in change(*entry).items()}
        shard.unlink()
        save_file(tensors, shard, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, shard.name)
    if (index := folder / "model.safetensors.index.json").exists():
        edit_json(index, weight_map=weight_map)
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


def load(folder, model_class=None, **options):
    """Load the model in stock transformers, with the experts' plain reference code."""
    model_class = model_class or getattr(
        transformers, json.loads((folder / "config.json").read_text())["architectures"][0]
    )
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model.requires_grad_(False)


def moe_blocks(model):
    """Return the router and the experts, by decoder layer index."""
    blocks = {i: getattr(layer, "mlp", None) or layer.block_sparse_moe for i, layer in enumerate(model.model.layers)}
    return {
        index: (getattr(block, "gate", None) or block.router, block.experts)
        for index, block in blocks.items()
        if hasattr(block, "experts")
    }


def settings(**config):
    return load_settings({"model": "unused", "dataset": "unused:1", "method": "reap"} | config)


def compute(batch_tokens=64, memory_bytes=10**9, dtype=torch.float32, host_bytes=0):
    return Compute(torch.device("cpu"), dtype, batch_tokens, memory_bytes, host_bytes=host_bytes)


def weights(folder):
    """Return a model's `Weights`. Those of a `shared` model are opened only once."""
    return _shared_weights(folder) if folder.is_relative_to(_SCRATCH.name) else Weights(folder)


_shared_weights = cache(Weights)


def runner(folder, **machine):
    return LayerRunner(weights(folder), compute(**machine), Path(tempfile.mkdtemp(dir=_SCRATCH.name)))


def targets(stored, format):
    return (row := find_format(format)).container.targets(stored, row)


def too_little_memory(folder):
    """Return enough bytes for a layer, but not to keep the model loaded."""
    return 4 * weights(folder).layout.parameters


def tokens(lengths, width=None, seed=0):
    """Return random sequences that hold the padding id as a real token too."""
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


def write_harness_tasks(folder):
    """Write two tasks for lm-eval, with their rows beside the folder: `sifting` has choices, `sayings` generates."""
    folder.mkdir()
    generator, rows = random.Random(0), folder.with_name("sifting.jsonl")
    choices = (generator.sample(["sift", "grain", "chaff", "wind", "toss it"], 3) for _ in range(12))
    rows.write_text(
        "".join(json.dumps({"q": f"Row {n}?", "a": words, "n": n % 3}) + "\n" for n, words in enumerate(choices))
    )
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}, "test_split": "test"}
    kinds = {
        "sifting": {"output_type": "multiple_choice", "doc_to_choice": "a", "doc_to_target": "n"},
        "sayings": {"doc_to_target": "q", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4}},
    }
    for name, kind in kinds.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "q", **source, **kind}))
    return folder
