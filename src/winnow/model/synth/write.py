"""Write a random checkpoint, a piece of a tensor at a time."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from winnow.errors import WinnowError, naming_model
from winnow.model.architecture.config import Config, sections
from winnow.model.architecture.derive import architecture_of
from winnow.model.architecture.router_fit import fit_routing
from winnow.model.checkpoint.headers import CONFIG
from winnow.model.checkpoint.weights import Weights
from winnow.model.synth.draw import random_tensors
from winnow.model.tensors.files import Pending, Shards, shards_size, split_by_size, write_shards
from winnow.model.tensors.names import SINGLE_FILE
from winnow.store.files import check_free_space, whole_folder

BOS, EOS = 0, 1
VOCABULARY = 259
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def synthesise(
    config: Config, folder: Path, dtype: str = "bfloat16", seed: int = 0, std: float = 0.02, shard_bytes: float = 4e9
) -> Weights:
    folder = folder.resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir()) or folder == Path.cwd()):
        raise WinnowError(f"{folder} is in the way. Name a new folder.")
    config = json.loads(json.dumps(config))
    for section in sections(config):
        for key in ("quantization_config", "torch_dtype"):
            section.pop(key, None)
        section["dtype"] = dtype
    with naming_model(config.get("model_type")):
        architecture = architecture_of(config)
        fit_routing(architecture)  # refuses what `inspect` would
    if (vocabulary := architecture.text_config.vocab_size) < VOCABULARY:
        raise WinnowError(f"vocab_size={vocabulary}: the tokenizer has {VOCABULARY} tokens. Raise it.")
    config.setdefault("architectures", [type(architecture.model).__name__])
    shards = _sharded(random_tensors(architecture, getattr(torch, dtype), seed, std), shard_bytes)
    with whole_folder(folder) as draft:
        check_free_space(folder, shards_size(shards))
        (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        byte_tokenizer().save_pretrained(draft)
        write_shards(draft, shards, "synth")
    return Weights(folder)


def _sharded(tensors: Mapping[str, Pending], shard_bytes: float) -> Shards:
    shards = list(split_by_size(tensors, shard_bytes))
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def byte_tokenizer(template: str | None = _TEMPLATE) -> PreTrainedTokenizerFast:
    """Return a tokenizer with one token per byte. Like Llama's, it adds BOS, and its padding is EOS."""
    symbols = ["<s>", "</s>", "<unused>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )
