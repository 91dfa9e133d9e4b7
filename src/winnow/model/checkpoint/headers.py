"""Read what a checkpoint folder holds, without loading a tensor."""

import json
import math
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from winnow.errors import WinnowError
from winnow.model.checkpoint.companions import CONFIGS, SETTINGS_FILES, left_out, needed_files
from winnow.model.tensors.names import DTYPES, INDEX, SINGLE_FILE

CONFIG = "config.json"
PICKLED = "pytorch_model*.bin*"  # with their index

# Weights in any format, what describes them, and hidden files. Only the shards that the index names are read.
NOT_COMPANIONS = (
    *(f"*.{suffix}" for suffix in ("safetensors", "bin", "pt", "pth", "ckpt", "gguf", "h5", "msgpack")),
    *("*.onnx*", "*.index.json", "consolidated*", "params.json", "original/*", "metal/*", "onnx/*"),
    *(".*", "*/.*"),
)


@dataclass(frozen=True)
class Header:
    shard: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in one of a model's JSON files."""
    try:
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
        raise ValueError("it holds no JSON object")
    except (OSError, ValueError) as error:
        raise WinnowError(f"{path} can't be read ({error}). Download or copy the model again.") from error


def _weight_map(folder: Path) -> dict[str, str]:
    if not isinstance(shards := read_json(folder / INDEX).get("weight_map"), dict):
        raise WinnowError(f"{folder / INDEX} has no weight_map. Download or copy the model again.")
    return shards


def shard_names(folder: Path) -> list[str]:
    names = sorted(set(_weight_map(folder).values())) if (folder / INDEX).is_file() else []
    # transformers too prefers the single file to an index that was left over.
    if (folder / SINGLE_FILE).is_file() and SINGLE_FILE not in names:
        return [SINGLE_FILE]
    if not names:
        raise WinnowError(f"{folder} has neither {SINGLE_FILE} nor {INDEX}. Save the model as safetensors.")
    for name in names:
        if Path(name).name != name:  # the smaller model's shards are written under the same names
            raise WinnowError(f"{folder / INDEX} names {name}, in another folder. Move it beside the index.")
    return names


def any_weight_files(folder: Path) -> list[str]:
    """Return the weight files of a model that is only run. Some are published in PyTorch's format alone."""
    pickled = sorted(path.name for path in folder.glob(PICKLED) if path.suffix == ".bin")
    return (
        pickled
        if pickled and not any((folder / name).is_file() for name in (SINGLE_FILE, INDEX))
        else shard_names(folder)
    )


def read_headers(folder: Path) -> dict[str, Header]:
    shards, headers = shard_names(folder), {}
    # Where two shards hold a tensor, the index says which counts.
    index = {} if shards == [SINGLE_FILE] else _weight_map(folder)
    for shard in shards:
        try:
            with safe_open(folder / shard, "numpy") as file:
                for name in list(file.keys()):
                    view = file.get_slice(name)
                    if name not in headers or index.get(name) == shard:
                        headers[name] = Header(shard, view.get_dtype(), tuple(view.get_shape()))
        except (OSError, SafetensorError) as error:
            raise WinnowError(
                f"{folder / shard} is missing or damaged ({error}). Download or copy it again."
            ) from error
    if absent := index.keys() - headers.keys():
        name = min(absent)
        raise WinnowError(f"{name} is missing from {folder / index[name]}, where the index puts it. Copy it again.")
    return headers


def tensor_names(path: Path) -> set[str]:
    """Return the names of the tensors in one of the safetensors files that Winnow wrote."""
    try:
        with safe_open(path, "numpy") as file:
            return set(file.keys())
    except SafetensorError as error:
        raise WinnowError(f"{path} is damaged ({error}). Delete it and run again.") from error


def weight_files(folder: Path) -> list[str]:
    """Return the shards, and their index if they have one."""
    shards = shard_names(folder)
    return shards if shards == [SINGLE_FILE] and not (folder / INDEX).is_file() else [*shards, INDEX]


def companion_files(folder: Path) -> list[str]:
    """Return the files that a model needs beside its weights in any format: config, tokenizer, code and licence."""
    names = set(weightless_files(folder))
    naming_code = names & set(CONFIGS) - {"generation_config.json"}
    return needed_files(folder, names, [read_json(folder / name) for name in naming_code])


def unneeded_files(folder: Path) -> list[str]:
    """Return what a model's folder holds besides the model. The Hub's client and git have files of their own."""
    own = (".cache/", ".git/", ".gitattributes", "winnow.json", INDEX, *SETTINGS_FILES)
    return [name for name in left_out(folder, [*companion_files(folder), *shard_names(folder)]) if name not in own]


def weightless_files(folder: Path) -> list[str]:
    """Return every file that holds no weights and is not hidden."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if not any(fnmatch(name, pattern) for pattern in NOT_COMPANIONS))
