"""Name a checkpoint and its recipe for publication, without the paths of the machine that made it."""

import re
from pathlib import Path
from typing import Any

from winnow.data.files.paths import is_local
from winnow.data.sources.spec import parse_spec
from winnow.quantise.formats import SOURCE

_IN_HUB_CACHE = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]+)/?$")
_BY_SOURCE = {"columns", "source_weights"}
_LONGEST_NAME = 96  # of a repository on the Hub


def public_names(are_paths: dict[str, bool]) -> dict[str, str]:
    """Return each source's name, which for a path is its last part. Paths that end alike are numbered."""
    names: dict[str, str] = {}
    for label, is_path in sorted(are_paths.items()):
        name = Path(label).name or "data" if is_path else label
        names[label] = f"{len(names) + 1}-{name}" if name in names.values() else name
    return names


def public_settings(record: dict[str, Any]) -> dict[str, Any]:
    """Return winnow.json's settings, with each local model, file and folder under its last name alone."""
    settings = {name: value for name, value in record["settings"].items() if name != "benchmark_data"}
    if "model" in settings and not settings.get("revision"):  # only a model from the Hub has one
        if cached := _IN_HUB_CACHE.search(settings["model"]):
            settings |= {"model": f"{cached[1]}/{cached[2]}", "revision": cached[3]}
        else:
            settings["model"] = Path(settings["model"]).name or "model"

    specs = parse_spec(settings["dataset"]) if settings.get("dataset") else []
    others = [label for key in _BY_SOURCE for label in settings.get(key, ())]
    names = public_names({spec.label: _is_path(spec.label, record) for spec in specs})
    names = public_names({label: _is_path(label, record) for label in others}) | names
    if specs:
        settings["dataset"] = ",".join(f"{names[spec.label]}:{spec.count}" for spec in specs)
    for key in settings.keys() & _BY_SOURCE:
        settings[key] = {names[label]: value for label, value in settings[key].items()}
    return settings


def hub_name(record: dict[str, Any]) -> str:
    """Return a name for the checkpoint that is valid on the Hub, such as Qwen3-30B-A3B-reconstruct-refit-96e."""
    settings = public_settings(record)
    changes = [] if settings.get("method") == "none" else [settings.get("method"), f"{record['plan']['experts']}e"]
    changes += [
        "winnow" if settings.get("quantiser") == "winnow" else None,  # a type's name alone means llama.cpp's mix
        f"{size:.4g}GB" if (size := settings.get("fit_gb")) else settings.get("format"),
    ]
    ending = "".join(f"-{part}" for part in changes if part not in (None, SOURCE.name))
    name = settings.get("model", "model").rpartition("/")[2][: _LONGEST_NAME - len(ending)] + ending
    return re.sub(r"[-.]{2,}", "-", re.sub(r"[^A-Za-z0-9_.]+", "-", name)).strip("-.")


def _is_path(label: str, record: dict[str, Any]) -> bool:
    if "data" in record:
        return not any(entry["source"] == label and "revision" in entry for entry in record["data"])
    # Earlier records don't say which sources are the Hub's, but have this key only if some are.
    return is_local(label) or "max_download_gb" not in record["settings"]
