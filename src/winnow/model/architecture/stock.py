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
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from winnow.errors import ModelFault, Unsupported, first_line
from winnow.model.architecture.config import Config, sections
from winnow.model.architecture.families import ALIASES

_GENERATORS = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES | MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # by `model_type`


def stock_config(config: Config, code_folder: Path | None = None) -> Any:
    """Return transformers' config for the dequantised model. `code_folder` holds any trusted remote code."""
    model_type = ALIASES.get(config.get("model_type", ""), config.get("model_type"))
    remote_class = (config.get("auto_map") or {}).get("AutoConfig")
    plain = json.loads(json.dumps(config)) | {"model_type": model_type}
    for section in sections(plain):
        section.pop("quantization_config", None)
        if section.get("output_router_logits"):
            section["output_router_logits"] = False
    if model_type in _GENERATORS:
        config_class = CONFIG_MAPPING[model_type]
        plain.pop("auto_map", None)
    elif remote_class and code_folder:
        config_class = get_class_from_dynamic_module(remote_class, code_folder)
    else:
        raise Unsupported(_lacking_class(model_type, has_code=bool(remote_class)))
    with tempfile.NamedTemporaryFile("w") as file:  # only the file reader decodes transformers' form of infinity
        print(json.dumps(plain), file=file, flush=True)
        parsed = config_class.from_json_file(file.name)
    parsed.name_or_path = str(code_folder or "")
    return parsed


def _lacking_class(model_type: Any, has_code: bool) -> str:
    """Say why transformers has no class that generates text for this type."""
    library, trust = f"transformers {transformers_version}", "If you trust the model's code, set trust_remote_code=true"
    if model_type not in CONFIG_MAPPING:
        return f"{library} does not know the model_type {model_type}. {trust if has_code else 'Upgrade it'}."
    home = model_type_to_module_name(model_type)
    if wholes := [name for name in _GENERATORS if model_type_to_module_name(name) == home]:
        remedy = trust if has_code else f"Choose a {wholes[0]} checkpoint, or upgrade transformers"
        return f"{library} runs {model_type} only as a part of {wholes[0]}, and has no class for it alone. {remedy}."
    return f"{model_type} is not a causal language model. Choose one that is."


def has_text_class(model_type: str) -> bool:
    """Return whether transformers can also load a multimodal model as its text model alone."""
    classes = (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type),
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type),
    )
    return None not in classes and classes[0] != classes[1]


def empty_model(
    config: Config, code_folder: Path | None = None, dtype: torch.dtype = torch.float32, text_only: bool = False
) -> Any:
    """Return the stock model, with every tensor on the meta device. `text_only` needs `has_text_class`."""
    try:
        parsed = stock_config(config, code_folder)
        is_text_only = (text_only or "text_config" not in config) and type(parsed) in MODEL_FOR_CAUSAL_LM_MAPPING
        has_towers = not is_text_only and type(parsed) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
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


def head_path(model: Any) -> str:
    """Return the path of the module that gives the logits. A multimodal class may leave it to its text model."""
    parts = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    head = next(head for part in parts if (head := part.get_output_embeddings()) is not None)
    return next(name for name, module in model.named_modules() if module is head)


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


def loaded_dtype(model: Any, name: str, built: torch.dtype) -> torch.dtype:
    """Return the type that `from_pretrained` gives a tensor. Rounding a router's bias would change its choices."""
    precise = set(model._keep_in_fp32_modules_strict or ())
    precise |= set(model._keep_in_fp32_modules or ()) if built == torch.float16 else set()
    return torch.float32 if built.is_floating_point and any(part in name for part in precise) else built
