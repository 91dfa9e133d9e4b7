"""Copy a checkpoint for publication, without this machine's paths and under a valid Hub name."""

import json
import re
import shutil
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from winnow.errors import WinnowError
from winnow.model.checkpoint.companions import (
    CONFIGS,
    SETTINGS_FILES,
)
from winnow.model.checkpoint.headers import companion_files, read_json, weight_files
from winnow.quantise.llama_cpp.tools import find_program, run_tool
from winnow.report.public_names import hub_name, public_settings
from winnow.run.migration import migrate_export
from winnow.store import checksums
from winnow.store.checksums import CARD, MODELFILE, RECORD
from winnow.store.files import check_free_space, copy_files, read_record, whole_folder, write_record, write_text

# Where transformers, trainers and quantisers note the files that they read a model from, and the keys that they used.
_PRIVATE_KEY = re.compile(
    r".*name_or_path|(tokenizer|special_tokens_map|vocab|merges)_file|(cache|offload|save)_dir"
    r"|(.*(auth|hf|hub|access)_)?token|.*(api_key|password|secret)"
)
_TOKENS_KEY = re.compile(r".*_tokens?(_decoder)?")  # whose values may look like anything
_WHOLE_PATH = re.compile(r"(~|/[\w.][^/\n]*|[A-Za-z]:)[/\\].+")
_MOST_FILE_MEGABYTES = 49_000  # the Hub has taken no file over 50 GB


def export(checkpoint: Path, folder: Path) -> Path:
    check_checkpoint(checkpoint)
    record = read_record(checkpoint / RECORD)
    copy = destination(checkpoint, folder, hub_name(record))
    names = model_files(checkpoint, record)
    with whole_folder(copy) as draft:
        check_free_space(copy, sum((checkpoint / name).stat().st_size for name in names))
        copy_files(checkpoint, [name for name in names if not name.endswith(".gguf")], draft)
        for name in (name for name in names if name.endswith(".gguf")):
            copy_gguf(checkpoint / name, draft)
        migrate_export(draft, record)
        write_record(draft / RECORD, public_record(record))
        for name in (*CONFIGS, *SETTINGS_FILES):
            _make_public(draft / name)
    return copy


def copy_gguf(source: Path, draft: Path) -> str:
    """Copy a GGUF file, in parts if it is too large for the Hub, and return the name that llama.cpp is given."""
    if source.stat().st_size <= _MOST_FILE_MEGABYTES * 10**6:
        shutil.copyfile(source, draft / source.name)
        return source.name
    run_tool(
        [find_program("llama-gguf-split"), "--split-max-size", f"{_MOST_FILE_MEGABYTES}M", source, draft / source.stem],
        f"llama-gguf-split failed on {source}. Check the free disk space.",
    )
    first = min(draft.glob(f"{source.stem}-00001-of-*.gguf")).name
    (draft / MODELFILE).unlink(missing_ok=True)  # Ollama reads no split file
    if (card := draft / CARD).exists():
        text = card.read_text(encoding="utf-8", errors="surrogateescape").replace(source.name, first)
        write_text(card, re.sub(r"For chat in Ollama.*\n", "", text), errors="surrogateescape")
    return first


def public_record(record: dict[str, Any]) -> dict[str, Any]:
    return record | {"settings": public_settings(record), "token_files": [], "left_out": []}


def model_files(checkpoint: Path, record: dict[str, Any]) -> list[str]:
    """Return the files that are published. A checkpoint may hold others, from its original or from its user."""
    quantisation = record.get("quantisation", {})
    weights = [quantisation[key] for key in ("file", "mmproj") if key in quantisation] or weight_files(checkpoint)
    weights += [MODELFILE] if "file" in quantisation and (checkpoint / MODELFILE).is_file() else []
    settings = [] if quantisation else [name for name in SETTINGS_FILES if (checkpoint / name).is_file()]
    return [RECORD, *weights, *settings, *companion_files(checkpoint)]


def check_checkpoint(checkpoint: Path) -> None:
    if not (checkpoint / RECORD).is_file():
        raise WinnowError(f"{checkpoint} has no {RECORD}. Name a folder in results/checkpoints.")
    folder = checkpoint.resolve()
    results = folder.parent.parent
    if checksums.checksum_path(results, folder).exists() and (fault := checksums.damage(results, folder)):
        raise WinnowError(f"{checkpoint} is damaged: {fault}. Repeat its run, which writes it again.")


def destination(checkpoint: Path, folder: Path, name: str) -> Path:
    copy = folder / name if folder.is_dir() else folder
    if copy.exists():
        raise WinnowError(f"{copy} exists already. Delete it, or name another folder.")
    if copy.resolve().is_relative_to(checkpoint.resolve()):
        raise WinnowError(f"{folder} lies inside the checkpoint. Name a folder outside it.")
    try:
        validate_repo_id(copy.name)
    except HFValidationError as error:
        raise WinnowError(f"'{copy.name}' is no valid name on the Hub. Try {copy.with_name(name)}.") from error
    return copy


def _make_public(path: Path) -> None:
    config = read_json(path) if path.exists() else {}
    if (public := _public(config)) != config:
        path.write_text(json.dumps(public, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _public(value: object) -> object:
    """Return a config, or a part of one, without private keys and with each path under its last name alone."""
    if isinstance(value, dict):
        kept = {key: part for key, part in value.items() if not (_PRIVATE_KEY.fullmatch(key) and part)}
        return {key: part if _TOKENS_KEY.fullmatch(key) else _public(part) for key, part in kept.items()}
    if isinstance(value, list):
        return list(map(_public, value))
    return PureWindowsPath(value).name if isinstance(value, str) and _WHOLE_PATH.fullmatch(value) else value
