"""Decide whether a GGUF file holds a checkpoint's layers for multi-token prediction (MTP)."""

import re

from winnow.model.architecture.config import Config, sections, without_mtp
from winnow.model.architecture.families import MTP_KEYS
from winnow.model.checkpoint.inspection import default_mtp_key
from winnow.model.checkpoint.tensor_map import TensorMap

_LAYER = re.compile(r"\.(\d+)\.")


def converter_input(stored: TensorMap, keeps_mtp: bool = True) -> tuple[Config, set[str], bool]:
    """Return the config for the converter, the stored tensors that it gets, and whether those include MTP layers.

    llama.cpp loads no file whose config and tensors disagree on their number. The model predicts alike without them.
    """
    config = stored.architecture.config
    declared = {count for section in sections(config) for key in MTP_KEYS if type(count := section.get(key)) is int}
    layers = {match[1] for name in stored.mtp_names if (match := _LAYER.search(name))}
    if keeps_mtp and layers and (not declared or len(layers) in declared):
        return config, set(stored.headers), True
    dropped = {part for name in stored.mtp_names for part in stored.tensors[name].stored}
    return without_mtp(config, default_mtp_key(stored)), stored.headers.keys() - dropped, False
