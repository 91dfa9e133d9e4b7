"""Build transformers' stock classes for a config, with no memory for their weights."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers import __version__ as transformers_version
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from winnow.architecture.config_edits import Config, sections
from winnow.architecture.families import ALIASES
from winnow.errors import ModelFault, Unsupported, first_line


def stock_config(config: Config, code_folder: Path | None = None) -> Any:
    """Return transformers' config for the dequantised model. `code_folder` holds any trusted remote code."""
    model_type = ALIASES.get(config.get("model_type", ""), config.get("model_type"))
    remote_class = (config.get("auto_map") or {}).get("AutoConfig")
    plain = json.loads(json.dumps(config)) | {"model_type": model_type}
    for section in sections(plain):
        section.pop("quantization_config", None)
        if section.get("output_router_logits"):
            section["output_router_logits"] = False
    if model_type in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[model_type]
        plain.pop("auto_map", None)
    elif remote_class and code_folder:
        config_class = get_class_from_dynamic_module(remote_class, code_folder)
    else:
        remedy = "If you trust the model's code, set trust_remote_code=true" if remote_class else "Upgrade it"
        raise Unsupported(f"transformers {transformers_version} does not know the model_type {model_type}. {remedy}.")
    with tempfile.TemporaryDirectory() as folder:  # only the file reader decodes transformers' form of infinity
        (path := Path(folder) / "config.json").write_text(json.dumps(plain), encoding="utf-8")
        parsed = config_class.from_json_file(path)
    parsed.name_or_path = str(code_folder or "")
    return parsed


def empty_model(config: Config, code_folder: Path | None = None, dtype: torch.dtype = torch.float32) -> Any:
    """Return the stock model, with every tensor on the meta device."""
    try:
        parsed = stock_config(config, code_folder)
        is_text_only = "text_config" not in config and type(parsed) in MODEL_FOR_CAUSAL_LM_MAPPING
        has_towers = not is_text_only and type(parsed) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if not (has_towers or code_folder or type(parsed) in MODEL_FOR_CAUSAL_LM_MAPPING):
            raise Unsupported(f"{config.get('model_type')} is not a causal language model. Choose one that is.")
        auto_class = AutoModelForImageTextToText if has_towers else AutoModelForCausalLM
        with torch.device("meta"):
            return auto_class.from_config(parsed, dtype=dtype, trust_remote_code=code_folder is not None).eval()
    except ModelFault:
        raise
    except Exception as error:  # the classes raise different types of error
        raise ModelFault(
            f"transformers can't build a text generator from this {config.get('model_type')} config "
            f"({type(error).__name__}: {first_line(error.__cause__ or error)}). Check config.json."
        ) from error


def fill_buffers(model: Any) -> None:
    """Compute the buffers that no checkpoint stores, such as rotary frequencies, as `from_pretrained` does."""
    stored = model.state_dict()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in stored:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()


def towers(model: Any) -> list[str]:
    """Return the paths of the vision and audio models, which text never reaches."""
    text_config = model.config.get_text_config()
    others = [getattr(model.config, key) for key in model.config.sub_configs]
    kinds = tuple(type(config) for config in others if config is not None and config is not text_config)

    def walk(module: nn.Module, path: str) -> list[str]:
        if isinstance(module, PreTrainedModel) and isinstance(module.config, kinds):
            return [path[:-1]]
        return [found for name, child in module.named_children() for found in walk(child, f"{path}{name}.")]

    return walk(model, "") if kinds else []
