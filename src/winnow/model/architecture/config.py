"""Read and change a model's `config.json`, working on the JSON itself so that nothing else changes."""

import copy
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from winnow.model.architecture.families import MTP_KEYS, TEXT_SECTIONS

Config = dict[str, Any]

# A number after `experts.`, in a name or in a pattern's group or class. `[0-9]+` is any expert, so it picks none.
_NAMES_AN_EXPERT = re.compile(r"(?<!_)experts(\\?\.|\[\.\])(?![(?:]*\[0-9\][+*])[(?:!\[^]*\d")


Settings = Mapping[str, Any]


def sections(config: Config) -> list[Config]:
    """Return the parts that describe the text model, innermost last. A vision tower's part is left out."""
    return [config, *(config[key] for key in TEXT_SECTIONS if isinstance(config.get(key), dict))]


def stated_counts(config: Config, count_keys: Collection[str]) -> set[int]:
    """Return every number of experts that the config states, once or per layer."""
    values = (section[key] for section in sections(config) for key in count_keys if section.get(key) is not None)
    return {count for value in values for count in (value if isinstance(value, list) else [value])}


def with_count(config: Config, count_keys: Collection[str], count: int) -> Config:
    changed = copy.deepcopy(config)
    for section in sections(changed):
        for key in count_keys:
            if (value := section.get(key)) is not None:
                section[key] = [count] * len(value) if isinstance(value, list) else count
    return changed


def mtp_depth(config: Config) -> int:
    """Return the most layers that multi-token prediction may have. Users zero the field and leave one's tensors."""
    declared = (section.get(key) for section in sections(config) for key in MTP_KEYS)
    return max([1, *(count for count in declared if isinstance(count, int))])


def without_mtp(config: Config, default_key: str | None) -> Config:
    """Return the config with no multi-token prediction. `default_key` is the field that declares it by default.

    A list with an entry per layer may have some for those layers too, and loses them.
    """
    changed = copy.deepcopy(config)
    depth, extra = sections(config)[-1].get("num_hidden_layers", 0), mtp_depth(config)
    for section in sections(changed) if depth else ():
        section |= {key: value[:depth] for key, value in section.items() if _is_per_layer(key, value, depth + extra)}
    stated = [(section, key) for section in sections(changed) for key in MTP_KEYS if key in section]
    for section, key in stated or ([(sections(changed)[-1], default_key)] if default_key else []):
        section[key] = False if isinstance(section.get(key), bool) else 0
    return changed


def _is_per_layer(key: str, value: Any, layers: int) -> bool:
    return isinstance(value, list) and len(value) == layers and not key.endswith(("token_id", "token_ids", "_tokens"))


def names_experts(entry: Any) -> bool:
    """Return whether an entry of a config picks experts by number, as a quantisation's list of exempt modules may."""
    return isinstance(entry, str) and bool(_NAMES_AN_EXPERT.search(entry))


def with_experts_renamed(value: Any, rename: Callable[[str], str | None]) -> Any:
    """Apply `rename` to every list item and key that names an expert. Where it gives None, the entry goes."""

    def new(item: Any) -> Any:
        if names_experts(item):
            return rename(item)
        return with_experts_renamed(item, rename)

    if isinstance(value, list):
        return [new(item) for item in value if item is None or new(item) is not None]
    if isinstance(value, Mapping):
        return {new(key): new(item) for key, item in value.items() if new(key) is not None}
    return value


def quantisation_settings(config: Config) -> Settings:
    return next(filter(None, (section.get("quantization_config") for section in sections(config))), {})


def mlx_settings(config: Config) -> Settings:
    return settings if isinstance(settings := config.get("quantization"), dict) and "bits" in settings else {}


def fp8_input_group(config: Config) -> int | None:
    """Return how many of a token's inputs share a scale, where a runtime rounds them to FP8 as they come.

    That is 0 where all do, and None where the checkpoint asks for no such rounding of all its quantised matrices.
    """
    settings = quantisation_settings(config)
    if settings.get("quant_method") == "fp8":
        is_dynamic = settings.get("activation_scheme", "dynamic") == "dynamic"
        return (settings.get("weight_block_size") or (0, 0))[1] if is_dynamic else None
    wanted = {"type": "float", "num_bits": 8, "dynamic": True}
    schemes = [group.get("input_activations") or {} for group in (settings.get("config_groups") or {}).values()]
    sizes = {(scheme.get("group_size") or 0) if wanted.items() <= scheme.items() else None for scheme in schemes}
    return sizes.pop() if len(sizes) == 1 else None
