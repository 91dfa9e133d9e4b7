"""`winnow export`: copy a checkpoint for publication, without this machine's paths and under a valid Hub name."""

import argparse
import json
import re
import shlex
import sys
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from winnow.errors import WinnowError
from winnow.model.checkpoint.companions import (
    CONFIGS,
    SETTINGS_FILES,
    adapter_files,
    left_out,
    left_out_notice,
    linked_licence,
)
from winnow.model.checkpoint.headers import companion_files, read_json, weight_files
from winnow.report.public_names import hub_name, public_settings
from winnow.run.migration import migrate_export
from winnow.store import checksums
from winnow.store.checksums import RECORD
from winnow.store.files import check_free_space, copy_files, read_record, whole_folder, write_record

# Where transformers, trainers and quantisers note the files that they read a model from, and the keys that they used.
_PRIVATE_KEY = re.compile(
    r".*name_or_path|(tokenizer|special_tokens_map|vocab|merges)_file|(cache|offload|save)_dir"
    r"|(.*(auth|hf|hub|access)_)?token|.*(api_key|password|secret)"
)
_TOKENS_KEY = re.compile(r".*_tokens?(_decoder)?")  # whose values may look like anything
_WHOLE_PATH = re.compile(r"(~|/[\w.][^/\n]*|[A-Za-z]:)[/\\].+")
_LOCAL_PATH = re.compile(
    rb"""(?:^|[\s"'=:])(?:~|/(?:home|Users|root|mnt|scratch|tmp|data|workspace))/\w""", re.MULTILINE
)
_LARGEST_SEARCHED = 10**7  # bytes


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("winnow export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder in results/checkpoints")
    parser.add_argument("folder", type=Path, help="the copy; or an existing folder, in which Winnow names the copy")
    given = parser.parse_args(arguments)
    checkpoint = given.checkpoint.expanduser()
    copy = export(checkpoint, given.folder.expanduser())
    record = read_record(checkpoint / RECORD)
    if unneeded := sorted({*record.get("left_out", ()), *left_out(checkpoint, _model_files(checkpoint, record))}):
        print(left_out_notice(unneeded))
    if adapter_files(checkpoint):
        print("Warning: the original came with an adapter, which Winnow did not merge into it.", file=sys.stderr)
    if (licence := linked_licence(copy)) and not (copy / licence).is_file():
        print(f"Warning: the card links to {licence}, which is missing. Copy it from the original.", file=sys.stderr)
    for name in _files_with_paths(copy):
        print(f"Warning: {copy / name} holds what looks like a local path. Edit or delete it.", file=sys.stderr)
    print(f"Exported to {copy}. Read its README.md, and then publish it:")
    print(f"  {shlex.join(['hf', 'upload', copy.name, str(copy)])}")


def export(checkpoint: Path, folder: Path) -> Path:
    _check_checkpoint(checkpoint)
    record = read_record(checkpoint / RECORD)
    copy = _destination(checkpoint, folder, hub_name(record))
    names, public = _model_files(checkpoint, record), public_settings(record)
    with whole_folder(copy) as draft:
        check_free_space(copy, sum((checkpoint / name).stat().st_size for name in names))
        copy_files(checkpoint, names, draft)
        migrate_export(draft, record)
        write_record(draft / RECORD, record | {"settings": public, "token_files": [], "left_out": []})
        for name in (*CONFIGS, *SETTINGS_FILES):
            _make_public(draft / name)
    return copy


def _model_files(checkpoint: Path, record: dict[str, Any]) -> list[str]:
    """Return the files that are published. A checkpoint may hold others, from its original or from its user."""
    quantisation = record.get("quantisation", {})
    weights = [quantisation["file"]] if "file" in quantisation else weight_files(checkpoint)
    settings = [] if quantisation else [name for name in SETTINGS_FILES if (checkpoint / name).is_file()]
    return [RECORD, *weights, *settings, *companion_files(checkpoint)]


def _check_checkpoint(checkpoint: Path) -> None:
    if not (checkpoint / RECORD).is_file():
        raise WinnowError(f"{checkpoint} has no {RECORD}. Name a folder in results/checkpoints.")
    folder = checkpoint.resolve()
    results = folder.parent.parent
    if checksums.checksum_path(results, folder).exists() and (fault := checksums.damage(results, folder)):
        raise WinnowError(f"{checkpoint} is damaged: {fault}. Repeat its run, which writes it again.")


def _destination(checkpoint: Path, folder: Path, name: str) -> Path:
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


def _files_with_paths(copy: Path) -> list[Path]:
    """Return files such as an edited card."""
    files = (path for path in sorted(copy.rglob("*")) if path.is_file() and path.stat().st_size <= _LARGEST_SEARCHED)
    searched = (path for path in files if path.suffix not in (".safetensors", ".gguf", ".model"))
    return [path.relative_to(copy) for path in searched if _LOCAL_PATH.search(path.read_bytes())]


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
