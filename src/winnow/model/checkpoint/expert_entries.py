"""Make the entries of a quantisation's settings that name single experts follow a pruning."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from winnow.errors import Unsupported
from winnow.model.architecture.config import Config, names_experts, with_experts_renamed
from winnow.model.checkpoint.companions import SETTINGS_FILES
from winnow.model.checkpoint.headers import read_json
from winnow.model.checkpoint.tensor_map import TensorMap

Survivors = Mapping[int, Sequence[int]]  # by layer, those for multi-token prediction too

_ONE_EXPERT = re.compile(r"((?:[\w.]*\.)?experts\.)(\d+)((?:\.[\w.]*)?)")
_IN_A_LAYER = re.compile(r"(^|\.)\d+\.")


def check_entries(value: Any, file: str, experts: int) -> None:
    """Refuse settings whose entries about single experts could not be renumbered."""
    if not isinstance(value, list | Mapping):
        return
    for_all_layers = defaultdict(set)
    for entry, setting in value.items() if isinstance(value, Mapping) else ((item, None) for item in value):
        check_entries(entry if setting is None else setting, file, experts)
        if not names_experts(entry):
            continue
        if not (match := _ONE_EXPERT.fullmatch(entry)):
            raise Unsupported(f"{file} picks experts by the pattern {entry}. List those modules by name.")
        if not _IN_A_LAYER.search(match[1]):
            for_all_layers[match[1], match[3], repr(setting)].add(int(match[2]))
    for (start, end, _), named in for_all_layers.items():
        if not named.issuperset(range(experts)):
            raise Unsupported(
                f"{file} singles out {start}{min(named)}{end} in all layers, which will keep different experts. "
                "List those modules by their full names."
            )


def read_settings_files(folder: Path) -> dict[str, Config]:
    return {name: read_json(folder / name) for name in SETTINGS_FILES if (folder / name).is_file()}


def with_survivors(settings: Config, stored: TensorMap, survivors: Survivors) -> Config:
    """Return the settings without the entries of removed experts, and with those of the others renumbered."""
    architecture, by_start = stored.architecture, {}
    for layer, keep in sorted(survivors.items()):  # an entry may have the class's name for a module, or the stored one
        by_start[f".{architecture.stack}.{layer}.{architecture.experts_path}."] = keep
        if match := _ONE_EXPERT.fullmatch(stored.experts[layer]["down"].names[0]):
            by_start[f".{match[1]}"] = keep

    def rename(entry: str) -> str | None:
        if not (match := _ONE_EXPERT.fullmatch(entry)):
            return entry
        keep = next((keep for start, keep in by_start.items() if start.endswith(f".{match[1].lstrip('.')}")), None)
        if keep is None:
            return entry
        return f"{match[1]}{keep.index(int(match[2]))}{match[3]}" if int(match[2]) in keep else None

    return with_experts_renamed(settings, rename)


def changed_settings_files(folder: Path, stored: TensorMap, survivors: Survivors) -> dict[str, str]:
    """Return, by name, the new text of those of the original's `SETTINGS_FILES` that the pruning changes."""
    return {
        name: json.dumps(changed, indent=2, ensure_ascii=False) + "\n"
        for name, settings in read_settings_files(folder).items()
        if (changed := with_survivors(settings, stored, survivors)) != settings
    }
