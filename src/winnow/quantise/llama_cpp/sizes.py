"""Predict the size of a GGUF file before any weight is at hand. `llama-quantize` says which type each tensor gets."""

import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import gguf
import numpy as np

from winnow.errors import WinnowError
from winnow.quantise.llama_cpp.convert import IMPORTANCE_NAME
from winnow.quantise.llama_cpp.files import write_importance_file
from winnow.quantise.llama_cpp.outline import Outline
from winnow.quantise.llama_cpp.tools import find_program, run_tool

Types = dict[str, str]  # by tensor

_MANY_EXPERTS = 9  # llama-quantize has rules for 8 experts and for fewer, and treats all larger numbers alike
_ADDED_METADATA_BYTES = 896  # by llama-quantize, the model's name and the repairs, at most
_TENSOR_LINE = re.compile(r"^\[ *\d+/ *\d+\] (\S+) +- \[.*\], type = +(\w+), size = .*?(?:\((\w+)\))?$", re.MULTILINE)


def stock_types(outline: Outline, counts: Iterable[int], file_types: Iterable[str]) -> dict[str, dict[int, Types]]:
    """Return the types that llama-quantize gives, by file type and then by the experts in each layer."""
    counts, file_types, program = list(counts), list(file_types), find_program("llama-quantize")
    found = dict[tuple[str, int], Types]()
    with tempfile.TemporaryDirectory() as scratch:
        # Some types take more bits if there is no matrix. What it holds makes no difference.
        write_importance_file(Path(scratch) / IMPORTANCE_NAME, {"unused": (np.ones((1, 1)), np.ones(1))}, 1, 1)
        for asked in {min(count, _MANY_EXPERTS) for count in counts}:
            _write_sparse(path := Path(scratch) / f"{asked}.gguf", outline, asked)
            found |= {(name, asked): _tensor_types(program, path, name, outline) for name in file_types}
    return {name: {count: found[name, min(count, _MANY_EXPERTS)] for count in counts} for name in file_types}


def tensor_bytes(outline: Outline, types: Types, experts: int) -> int:
    return sum(tensor.with_experts(experts).size_bytes(types[tensor.name]) for tensor in outline.tensors)


def header_bytes(outline: Outline, chat_template: str | None = None) -> int:
    """Return the most that precedes the tensors, with a template that replaces the model's."""
    return _padded(outline.header_bytes + _ADDED_METADATA_BYTES) + len((chat_template or "").encode())


def _padded(size: int) -> int:
    return gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT)


def _tensor_types(program: Path, path: Path, file_type: str, outline: Outline) -> Types:
    output = run_tool(
        [program, "--dry-run", "--allow-requantize", "--imatrix", IMPORTANCE_NAME, path, file_type],
        f"format={file_type}: `llama-quantize --dry-run` can't size this model. Install a later llama.cpp.",
        path.parent,
    )
    types = {name: (new or old).upper() for name, old, new in _TENSOR_LINE.findall(output)}
    if unlisted := [tensor.name for tensor in outline.tensors if tensor.name not in types]:
        raise WinnowError(
            f"format={file_type}: `{program} --dry-run` gives no type for {unlisted[0]} in a form that Winnow can "
            "read. Install the llama.cpp that docs/gguf.md names."
        )
    return types


def _write_sparse(path: Path, outline: Outline, experts: int) -> None:
    """Write a GGUF file of zeros and without a tokenizer, which takes no room on disk."""
    writer = gguf.GGUFWriter(path, outline.architecture)
    # The routing decides no size, and this one is valid for any number of experts.
    changed = {"expert_count": experts, "expert_used_count": 1, "expert_group_count": 1, "expert_group_used_count": 1}
    for key, value, kind, item_kind in outline.settings:
        item_kind = None if item_kind is None else gguf.GGUFValueType(item_kind)
        writer.add_key_value(key, changed.get(key.partition(".")[2], value), gguf.GGUFValueType(kind), item_kind)
    data_bytes = 0
    for tensor in (tensor.with_experts(experts) for tensor in outline.tensors):
        size, dtype = tensor.size_bytes(tensor.dtype), gguf.GGMLQuantizationType[tensor.dtype]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("float32"), size, dtype)
        data_bytes += size
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, _padded(path.stat().st_size) + data_bytes)
