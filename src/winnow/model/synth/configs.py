"""Make a tiny config for any architecture, from its class's defaults."""

import copy
import dataclasses
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from winnow.errors import WinnowError, first_line
from winnow.model.architecture.config import Config, sections
from winnow.model.checkpoint.headers import CONFIG, read_json

_SIZES = tomllib.loads(Path(__file__).with_name("tiny.toml").read_text(encoding="utf-8"))


def tiny_config(model_type: str, changes: Mapping[str, Any]) -> Config:
    """Return a tiny config for the model type, with `changes` made to the text model's settings."""
    if model_type not in CONFIG_MAPPING:
        raise WinnowError(f"{model_type} is no model_type of transformers. docs/models.md lists those supported.")
    config_class = CONFIG_MAPPING[model_type]
    text_class = type(config_class().get_text_config())
    if unknown := [key for key in changes if _field_name(text_class, key) not in _fields(text_class)]:
        raise WinnowError(f"{unknown[0]} is no setting of {model_type}. It has: {', '.join(_fields(text_class))}.")
    try:
        config = config_class(**_arguments(config_class(), text_class, changes))
    except Exception as error:  # the classes raise different types of error
        raise WinnowError(
            f"{model_type} refuses these settings ({first_line(error.__cause__ or error)}). Change them."
        ) from error
    return json.loads(config.to_json_string(use_diff=True))


def copied_config(path: Path, changes: Mapping[str, Any]) -> Config:
    """Return a real model's config with `changes`. `path` is its config.json, or the folder that holds that."""
    config = read_json(path if path.is_file() else path / CONFIG)
    text = sections(config)[-1]
    if unknown := [key for key in changes if key not in text]:
        raise WinnowError(f"{unknown[0]} is not in {path}. It has: {', '.join(text)}.")
    text.update(changes)
    return config


def _arguments(default: Any, text_class: type, changes: Mapping[str, Any]) -> Config:
    config_class = type(default)
    is_text = config_class is text_class
    rules = _SIZES["text"] if is_text else {} if "text_config" in default.sub_configs else _SIZES["tower"]
    sizes = {
        field: size for field in _fields(config_class) for rule, size in rules.items() if re.fullmatch(rule, field)
    }
    if is_text and sizes.get("kv_lora_rank"):  # latent attention has a key for every head
        sizes |= {"num_key_value_heads": changes.get("num_attention_heads", sizes["num_attention_heads"])}
        sizes.pop("head_dim", None)
    sizes |= copy.deepcopy(_SIZES["exceptions"].get(default.model_type, {}))
    if is_text:
        sizes |= {_field_name(config_class, key): value for key, value in changes.items()}
    for key in default.sub_configs:
        if (part := getattr(default, key)) is not None:
            sizes[key] = {"model_type": part.model_type, **_arguments(part, text_class, changes)}
    return sizes


def _fields(config_class: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(config_class)]


def _field_name(config_class: Any, key: str) -> str:
    aliases = config_class.attribute_map
    spellings = [key, aliases.get(key), *(alias for alias, name in aliases.items() if name == key)]
    return next((name for name in spellings if name in _fields(config_class)), key)
