"""Tell the files that a model needs beside its weights from whatever else lies in its folder."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import huggingface_hub as hub  # it loads each part at its first use
import yaml

from winnow.errors import WinnowError

CARD = "README.md"
CONFIGS = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
# Where ModelOpt, GPTQ's tools and AWQ's keep their settings, besides config.json or in place of it.
SETTINGS_FILES = ("hf_quant_config.json", "quantize_config.json", "quantization_config.json", "quant_config.json")

_NEEDED = (
    *(CARD, *CONFIGS, "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("tokenizer.json", "tokenizer.[0-9]*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tokenizer.model.v[0-9]*", "tiktoken.model"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model", "*.tiktoken"),
    *("custom_generate/generate.py", "encoding/encoding*.py", "*_tool_parser.py", "*_reasoning_parser.py"),
)
_LICENCE = re.compile(
    r"((model|code|third[-_]party)[-_])?(licen[cs]es?|notices?|copying|(acceptable_)?us(ag)?e_policy)"
    r"([-_.](model|code|weights|agreement|apache|mit))?(\.(md|txt|rst|pdf))?",
    re.IGNORECASE,
)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+(\.+)([\w.]*)\s+import\s+(\([^)]*\)|.*)", re.MULTILINE)
_VOCABULARY_FILES = re.compile(r"vocab_files_names[^=\n]*=\s*\{([^}]*)\}", re.IGNORECASE)


ADAPTER_CONFIG = "adapter_config.json"
MERGE_REMEDY = (
    "Merge it first, with PEFT's `AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload()`, save that "
    "model and its tokenizer in a new folder, and give that folder"
)

_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")


def needed_files(folder: Path, names: Collection[str], configs: Iterable[dict[str, Any]]) -> list[str]:
    """Return those of the folder's files that have a known name, or that its card, configs or code refer to."""
    waiting = [name for name in names if any(_matches(name, known) for known in _NEEDED)]
    waiting += [*licence_files(folder, names), *(file for config in configs for file in _code_files(config))]
    needed = set()
    while waiting:
        if (name := waiting.pop()) in names and name not in needed:
            needed.add(name)
            waiting += _used_by(folder, name) if name.endswith(".py") else ()
    return sorted(needed)


def licence_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Return those of the folder's files that must accompany the model in any format."""
    linked = linked_licence(folder)
    return [name for name in names if name == linked or _LICENCE.fullmatch(name)]


def linked_licence(folder: Path) -> str | None:
    """Return the file that the card's `license_link` names, unless that is a URL."""
    try:
        link = (hub.metadata_load(folder / CARD) or {}).get("license_link")
    except (OSError, ValueError, yaml.YAMLError):  # the writer of the new card warns of a card that it can't read
        return None
    return posixpath.normpath(unquote(link)) if isinstance(link, str) and link and "://" not in link else None


def left_out(folder: Path, copied: Collection[str]) -> list[str]:
    """Return all else that the folder holds. A folder of which nothing is copied is named as a whole."""
    entered = {parent.as_posix() for name in copied for parent in PurePosixPath(name).parents} | {"."}
    entries = (path for name in entered if (folder / name).is_dir() for path in (folder / name).iterdir())
    names = {path.relative_to(folder).as_posix(): path.is_dir() for path in entries}
    return sorted(name + "/" * is_folder for name, is_folder in names.items() if name not in {*copied, *entered})


def left_out_notice(names: list[str]) -> str:
    return f"The model does not need these files of its folder, so they are left out: {', '.join(map(repr, names))}."


def _matches(name: str, pattern: str) -> bool:
    return name.count("/") == pattern.count("/") and fnmatch(name, pattern)


def _code_files(config: dict[str, Any]) -> Iterator[str]:
    """Yield the module of each class that a config, or a part of it, names in `auto_map`."""
    classes = config.get("auto_map") or {}
    for entry in classes.values() if isinstance(classes, dict) else [classes]:
        for reference in filter(None, entry if isinstance(entry, list) else [entry]):
            yield reference.rpartition("--")[2].rpartition(".")[0] + ".py"
    for part in config.values():
        yield from _code_files(part) if isinstance(part, dict) else ()


def _used_by(folder: Path, module: str) -> Iterator[str]:
    """Yield the names that a module's relative imports may have, and those of a tokenizer's vocabulary."""
    code = (folder / module).read_text(encoding="utf-8", errors="replace")
    for dots, package, members in _RELATIVE_IMPORT.findall(code):
        start = posixpath.join(module, *[".."] * len(dots), *package.split("."))
        for path in (start, *(f"{start}/{member}" for member in re.findall(r"\w+", members))):
            yield from (posixpath.normpath(path) + ".py", posixpath.normpath(f"{path}/__init__.py"))
    for entries in _VOCABULARY_FILES.findall(code):
        yield from map(posixpath.normpath, re.findall(r""":\s*["']([^"']+)""", entries))


def adapter_files(folder: Path) -> list[str]:
    return [name for name in _FILES if (folder / name).is_file()]


def refuse_adapter(folder: Path, setting: str) -> None:
    """Raise if the folder holds an adapter, beside weights or alone. `setting` is such as model=NAME.

    Winnow reads only the base weights.
    """
    if found := adapter_files(folder):
        raise WinnowError(
            f"{setting} holds a LoRA or other adapter ({', '.join(found)}), which Winnow does not apply. "
            f"{MERGE_REMEDY}. If the weights already include it, give a folder without the adapter's files."
        )
