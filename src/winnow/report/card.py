"""Write a checkpoint's model card, and keep its measurements up to date."""

import json
import logging
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import yaml
from huggingface_hub import metadata_load

from winnow.errors import first_line
from winnow.model.architecture.feasibility import expert_count_warning
from winnow.model.architecture.layout import Layout
from winnow.quantise.containers.base import Serving
from winnow.quantise.formats import container_of
from winnow.report.public_names import hub_name, public_settings
from winnow.report.tables import markdown_text
from winnow.store.checksums import CARD, RECORD
from winnow.store.files import read_record, write_text

log = logging.getLogger(__name__)

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_START, _END = "<!-- Winnow rewrites this table after each evaluation. -->", "<!-- End of Winnow's table. -->"
_MEASUREMENTS = re.compile(f"{re.escape(_START)}.*?{re.escape(_END)}", re.DOTALL)
_COMMANDS = re.compile(r"(<!-- Winnow rewrites these commands.*?-->).*?(<!-- End of Winnow's commands. -->)", re.DOTALL)
_NOT_MEASURED = "Nothing has been measured yet."


def write_card(folder: Path, original: Path, layout: Layout) -> None:
    """Write a checkpoint's README.md. The original's is left out, since its scores and sizes are not this model's."""
    metadata = {key: value for key, value in card_metadata(original).items() if key in _INHERITED}
    sizes = layout.model_dump(include={"model_type", "experts", "parameters", "size_bytes"})
    write_text(folder / CARD, card_text(metadata, sizes, read_record(folder / RECORD), layout))


def update_card(folder: Path, measurements: str | None, commands: Sequence[str]) -> None:
    """Replace the card's measurements and the commands that Winnow gave it, and nothing that its publisher wrote."""
    if not (path := folder / CARD).exists():
        return
    before = path.read_text(encoding="utf-8", errors="surrogateescape")
    text = _MEASUREMENTS.sub(lambda _: _marked(measurements), before) if measurements else before
    block = "".join(f"    {command}\n" for command in commands)
    if (text := _COMMANDS.sub(lambda found: f"{found[1]}\n\n{block}\n{found[2]}", text)) != before:
        write_text(path, text, errors="surrogateescape")


def card_text(metadata: dict[str, Any], original: dict[str, Any], record: dict[str, Any], layout: Layout | None) -> str:
    """Return a card without measurements. `original` holds the original's sizes, and `layout` is its layout."""
    settings = public_settings(record)
    quantisation = record.get("quantisation", {})
    container = container_of(record)
    metadata = {"library_name": container.library(record), "tags": ["winnow", "mixture-of-experts"]} | metadata
    metadata |= {"pipeline_tag": "text-generation"} if quantisation.get("lacks_towers") else {}
    if settings.get("revision"):  # only models from the Hub have one
        metadata["base_model"] = settings["model"]
        metadata |= {"base_model_relation": "quantized"} if quantisation else {}
    environment = jinja2.Environment(loader=jinja2.PackageLoader("winnow.report", "."), keep_trailing_newline=True)
    environment.filters["text"] = markdown_text
    recipe = json.dumps(settings | ({"data": record["data"]} if "data" in record else {}), indent=2, ensure_ascii=False)
    return environment.get_template("card.md.jinja").render(
        metadata=yaml.safe_dump(metadata, allow_unicode=True),
        has_licence="license" in metadata,
        name=hub_name(record),
        original_name=settings.get("model", "a model"),
        original=original,
        experts=record["plan"]["experts"],
        parameters=record["parameters"],
        size_bytes=record["size_bytes"],
        settings=settings,
        warning=layout and "vllm" in container.runtimes and expert_count_warning(layout, record["plan"]["experts"]),
        quantisation=quantisation,
        commands=container.serving_commands(Path(), record, layout, Serving()),
        gpu_flags=container.gpu_flags(record, layout),
        measurements=_marked(_NOT_MEASURED),
        recipe=textwrap.indent(recipe, "    "),  # no name in the settings can break out of that
    )


def _marked(measurements: str) -> str:
    return f"{_START}\n\n{measurements}\n\n{_END}"


def card_metadata(folder: Path) -> dict[str, Any]:
    if not (path := folder / CARD).exists():
        return {}
    try:
        return metadata_load(path) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        log.warning("%s can't be parsed (%s). Add its licence to the new model card yourself.", path, first_line(error))
        return {}
