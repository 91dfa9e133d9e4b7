"""The smaller model's card: its base model, recipe and licence."""

import json
from typing import Any

import yaml
from huggingface_hub import metadata_load

from winnow.formats.weights import Weights

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def model_card(source: Weights, record: dict[str, Any]) -> str:
    """The original's text is left out, since its scores and sizes are not this model's."""
    settings, plan = record["settings"], record["plan"]
    metadata = {key: value for key, value in _source_metadata(source).items() if key in _INHERITED}
    metadata |= {"library_name": "transformers", "tags": ["winnow", "mixture-of-experts"]}
    if settings.get("revision"):  # only models from the Hub have one
        metadata["base_model"] = settings["model"]
    # Indented JSON, which no name or path in the settings can break out of.
    recipe = "\n".join(f"    {line}" for line in json.dumps(settings, indent=2, ensure_ascii=False).split("\n"))
    return f"""---
{yaml.safe_dump(metadata, allow_unicode=True)}---

# A smaller Mixture-of-Experts model

Winnow made this checkpoint, without training, from the `model` named below. It has {plan["experts"]} experts \
per layer where that has {source.layout.experts}, and {record["parameters"]:,} parameters where that has \
{source.layout.parameters:,}. It loads wherever the base model does, whose licence applies.

Expect it to lose most on text unlike its calibration data. `winnow.json` holds the plan for every layer.

## Recipe

{recipe}
"""


def _source_metadata(source: Weights) -> dict[str, Any]:
    try:
        return metadata_load(source.folder / "README.md") or {}
    except (OSError, ValueError, yaml.YAMLError):  # a model needs no readable card
        return {}
