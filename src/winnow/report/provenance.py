"""Record what a run was made from and with, so that another person can repeat it."""

import os
import platform
import re
import shlex
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from winnow.data.sources.spec import Source
from winnow.model.resolved import Model
from winnow.report.files import RunFiles
from winnow.report.tables import Row

if TYPE_CHECKING:
    import torch

_LIBRARIES = ("winnow-moe", "torch", "transformers", "tokenizers", "evalplus", "lm_eval", "snakemake")


def provenance_rows(files: RunFiles, devices: list[str]) -> list[Row]:
    """Return rows of `item`, `name` and `value`. `devices` are those on which fidelity was measured."""
    memory_gb, values = psutil.virtual_memory().total / 1e9, files.settings.values
    models = (model.subject.model for model in files.models if not model.subject.variant)
    entries = [
        *([("command", "", shlex.join(files.command))] if files.command else []),
        *(("model", model.name, _version(model)) for model in models),
        *dict.fromkeys(("data", *entry) for source in files.sources for entry in _data_versions(source)),
        *(("tasks", name, file) for name, file in files.benchmarks.items()),
        ("version", "python", platform.python_version()),
        *(("version", name, version(name)) for name in _LIBRARIES),
        ("hardware", "submitting host", f"{processor_name()}, {os.cpu_count()} cores, {memory_gb:.0f} GB"),
        *(("hardware", "fidelity", device) for device in devices),
        *(("setting", name, str(values[name])) for name in files.settings.chosen),
    ]
    return [dict(zip(("item", "name", "value"), entry, strict=True)) for entry in entries]


def processor_name() -> str:
    description = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", description.read_text(encoding="utf-8")) if description.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def device_name(device: "torch.device") -> str:
    import torch

    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).get_device_name(device)
    return processor_name() if device.type == "cpu" else device.type


def _version(model: Model) -> str:
    return f"revision {model.commit}" if model.commit else f"fingerprint {model.weights}"


def _data_versions(source: Source) -> list[tuple[str, str]]:
    if source.kind == "local":
        return [(str(file), f"sha256 {digest}") for file, digest in zip(source.files, source.sha256, strict=True)]
    words = {"hub": "revision", "stdlib": "Python", "general": "rows", "generated": "requests"}
    return [(source.spec.label, f"{words[source.kind]} {source.content}")]
