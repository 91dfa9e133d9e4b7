"""Record what a run was made from and with, so that another person can repeat it."""

import os
import platform
import re
import shlex
from importlib.metadata import version
from pathlib import Path

import psutil

from winnow.data.source import Source
from winnow.model.resolved import Model
from winnow.report.files import RunFiles
from winnow.report.tables import Row
from winnow.run.config.settings import Settings

_LIBRARIES = ("winnow-moe", "torch", "transformers", "tokenizers", "evalplus", "lm_eval", "snakemake")


def provenance_rows(files: RunFiles, devices: list[str]) -> list[Row]:
    """Return rows of `item`, `name` and `value`. `devices` are those on which fidelity was measured."""
    run, memory_gb = files.run, psutil.virtual_memory().total / 1e9
    sources = dict.fromkeys((*run.sources, *run.heldout, *run.off_calibration))
    settings = files.settings.model_dump(mode="json", exclude_none=True)
    entries = [
        *([("command", "", shlex.join(run.command))] if run.command else []),
        *(("model", model.name, _version(model)) for model in (run.model, *run.compared.values())),
        *dict.fromkeys(("data", *entry) for source in sources for entry in _data_versions(source)),
        *(("tasks", name, file) for name, file in run.benchmarks.items()),
        ("version", "python", platform.python_version()),
        *(("version", name, version(name)) for name in _LIBRARIES),
        ("hardware", "submitting host", f"{processor_name()}, {os.cpu_count()} cores, {memory_gb:.0f} GB"),
        *(("hardware", "fidelity", device) for device in devices),
        *(
            ("setting", name, str(value))
            for name, value in settings.items()
            if getattr(files.settings, name) != Settings.model_fields[name].default
        ),
    ]
    return [dict(zip(("item", "name", "value"), entry, strict=True)) for entry in entries]


def processor_name() -> str:
    description = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", description.read_text(encoding="utf-8")) if description.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def _version(model: Model) -> str:
    return f"revision {model.commit}" if model.commit else f"fingerprint {model.weights}"


def _data_versions(source: Source) -> list[tuple[str, str]]:
    if source.kind == "local":
        return [(str(file), f"sha256 {digest}") for file, digest in zip(source.files, source.sha256, strict=True)]
    words = {"hub": "revision", "stdlib": "Python", "generated": "requests"}
    return [(source.spec.label, f"{words[source.kind]} {source.content}")]
