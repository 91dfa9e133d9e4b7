"""`winnow export`: copy a checkpoint for publication, without this machine's paths and under a valid Hub name."""

import argparse
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from winnow.checkpoint.card import RECORD, update_card
from winnow.checkpoint.public import hub_name, public_settings
from winnow.errors import WinnowError
from winnow.formats.headers import read_json
from winnow.storage import check_free_space, read_record, whole_folder, write_record
from winnow.store import checksums

# Where transformers notes the folder that it read a model from.
_CONFIGS = ("config.json", "generation_config.json", "tokenizer_config.json")
_PATH_KEYS = ("_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file")
_LOCAL_PATH = re.compile(
    rb"""(?:^|[\s"'=:])(?:~|/(?:home|Users|root|mnt|scratch|tmp|data|workspace))/\w""", re.MULTILINE
)
_LARGEST_SEARCHED = 10**7  # bytes


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("winnow export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder in results/checkpoints")
    parser.add_argument("folder", type=Path, help="the copy; or an existing folder, in which Winnow names the copy")
    given = parser.parse_args(arguments)
    copy = export(given.checkpoint.expanduser(), given.folder.expanduser())
    for name in _files_with_paths(copy):
        print(f"Warning: {copy / name} holds what looks like a local path. Edit or delete it.", file=sys.stderr)
    print(f"Exported to {copy}. Read its README.md, and then publish it:")
    print(f"  {shlex.join(['hf', 'upload', copy.name, str(copy)])}")


def export(checkpoint: Path, folder: Path) -> Path:
    _check_checkpoint(checkpoint)
    record = read_record(checkpoint / RECORD)
    copy = _destination(checkpoint, folder, hub_name(record))
    with whole_folder(copy) as draft:
        check_free_space(copy, sum(path.stat().st_size for path in checkpoint.rglob("*") if path.is_file()))
        shutil.copytree(checkpoint, draft, dirs_exist_ok=True)  # follows links
        update_card(draft)
        write_record(draft / RECORD, record | {"settings": public_settings(record), "token_files": []})
        for name in _CONFIGS:
            _remove_paths(draft / name)
    return copy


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
    """Return files such as an edited card, or training logs that came with the original."""
    files = (path for path in sorted(copy.rglob("*")) if path.is_file() and path.stat().st_size <= _LARGEST_SEARCHED)
    searched = (path for path in files if path.suffix not in (".safetensors", ".gguf", ".model"))
    return [path.relative_to(copy) for path in searched if _LOCAL_PATH.search(path.read_bytes())]


def _remove_paths(path: Path) -> None:
    config = read_json(path) if path.exists() else {}
    if (public := _without_paths(config)) != config:
        path.write_text(json.dumps(public, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _without_paths(config: object) -> object:
    if not isinstance(config, dict):
        return config
    return {key: _without_paths(value) for key, value in config.items() if not (key in _PATH_KEYS and value)}
