"""Choose the calibration data of a run that names none."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from winnow.bundled import workflow_folder
from winnow.data.sources.spec import SourceSpec, parse_spec
from winnow.run.config.values import none_if_default

NO_GENERAL_MIX = (
    "Winnow calibrates on a general mix from the Hugging Face Hub unless `dataset` names other text, and the Hub does "
    "not give {name} here ({cause}). Check the network, or name text like that which you need the model for, as in "
    "dataset=my-chats.jsonl:256. With dataset=self-generated:256 the model writes its own, if it fits in memory."
)


def default_data(config: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Return the keys that a config without a `dataset` gets, and a notice that says so."""
    if none_if_default(config.get("dataset")) is not None:
        return {}, None
    quick_start = _recipe("quick-start")
    if config.get("model") == quick_start["model"]:
        keys = {key: value for key, value in quick_start.items() if key == "dataset" or key not in config}
        if any(none_if_default(config.get(key)) for key in ("fit_gb", "vram_gb", "ram_gb")):
            keys.pop("heldout", None)  # too few rows to choose among candidates by
        listed = " ".join(f"{key}={value}" for key, value in keys.items())
        return keys, f"This is the quick start, with {listed}. For a model to use, name more text in `dataset`."
    mix = ",".join(map(str, general_mix()))
    return {"dataset": mix}, (
        "No `dataset` is set, so calibration uses a general mix of chat, many languages, prose, code, maths, science "
        f'and tool calls: dataset="{mix}". The smaller model keeps what this exercises, so add text like yours.'
    )


def general_mix() -> list[SourceSpec]:
    return parse_spec(",".join(_recipe("general")["dataset"]))


def _recipe(name: str) -> dict[str, Any]:
    return yaml.safe_load(Path(workflow_folder(), "config", f"{name}.yaml").read_text(encoding="utf-8"))
