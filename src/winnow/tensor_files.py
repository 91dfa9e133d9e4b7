"""Winnow's own safetensors files, with a versioned JSON record in the header."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from winnow.errors import WinnowError
from winnow.storage import stamp, unstamp, whole_file


def save_safetensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None) -> None:
    path.touch()
    mode = path.stat().st_mode
    save_file({name: tensor.contiguous().cpu() for name, tensor in tensors.items()}, path, metadata)
    path.chmod(mode)  # safetensors ignores the umask and makes files private


def write_tensors(path: Path, tensors: Mapping[Any, Tensor], **record: Any) -> None:
    with whole_file(path) as partial:
        # One key: safetensors orders several at random, and the bytes must repeat.
        save_safetensors(partial, tensors, {"winnow": json.dumps(stamp(record))})


def read_tensors(path: Path, prefix: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors whose names start with `prefix`, named without it, and the file's record."""
    try:
        with safe_open(path, "pt") as file:
            record = unstamp(json.loads((file.metadata() or {}).get("winnow", "{}")), path)
            names = [name for name in list(file.keys()) if name.startswith(prefix)]
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names}, record
    except SafetensorError as error:
        raise WinnowError(f"{path} is damaged ({error}). Delete it and run again.") from error
