"""Read a model's `quantization_config`. This module imports no torch."""

from collections.abc import Mapping
from typing import Any

from winnow.model.architecture.config_edits import Config, sections

Settings = Mapping[str, Any]


def quantisation_settings(config: Config) -> Settings:
    return next(filter(None, (section.get("quantization_config") for section in sections(config))), {})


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
