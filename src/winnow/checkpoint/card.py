"""Write the smaller model's card, which gives the original, recipe and licence."""

import json
import logging
from typing import Any

import yaml
from huggingface_hub import metadata_load

from winnow.architecture.feasibility import expert_count_warning
from winnow.errors import first_line
from winnow.formats.weights import Weights

log = logging.getLogger(__name__)

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def model_card(source: Weights, record: dict[str, Any]) -> str:
    """Return the text of README.md. The original's is left out, since its scores and sizes are not this model's."""
    settings, plan = record["settings"], record["plan"]
    metadata = {key: value for key, value in _source_metadata(source).items() if key in _INHERITED}
    metadata |= {"library_name": "transformers", "tags": ["winnow", "mixture-of-experts"]}
    if settings.get("revision"):  # only models from the Hub have one
        metadata["base_model"] = settings["model"]
    warning = expert_count_warning(source.layout, plan["experts"])
    # Indented JSON, which no name or path in the settings can break out of.
    recipe = "\n".join(f"    {line}" for line in json.dumps(settings, indent=2, ensure_ascii=False).split("\n"))
    return f"""---
{yaml.safe_dump(metadata, allow_unicode=True)}---

# A smaller Mixture-of-Experts model

Winnow made this checkpoint, without training, from the `model` named below. It has {plan["experts"]} experts \
per layer where that has {source.layout.experts}, and {record["parameters"]:,} parameters where that has \
{source.layout.parameters:,}. The original's licence applies.

Winnow verified the tensors' names and shapes against transformers' class for the new config. That check does not \
run the model in any server.{f" {warning}" if warning else ""}

Expect it to lose most on text unlike its calibration data. `winnow.json` holds the plan for every layer.

## Recipe

{recipe}
"""


def _source_metadata(source: Weights) -> dict[str, Any]:
    path = source.folder / "README.md"
    if not path.exists():
        return {}
    try:
        return metadata_load(path) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        log.warning("%s can't be parsed (%s). Add its licence to the new model card yourself.", path, first_line(error))
        return {}
