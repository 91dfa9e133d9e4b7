"""Predict the size of a GGUF file before any weight is at hand. `llama-quantize` says which type each tensor gets."""

import math
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import gguf
import numpy as np

from winnow.errors import WinnowError
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.quantise.llama_cpp.convert import IMPORTANCE_NAME
from winnow.quantise.llama_cpp.files import write_importance_file
from winnow.quantise.llama_cpp.outline import GgufTensor, Outline, read_outline
from winnow.quantise.llama_cpp.tools import find_program, run_tool

_MANY_EXPERTS = 9  # llama-quantize has rules for 8 experts and for fewer, and treats all larger numbers alike
_ADDED_METADATA_BYTES = 896  # by llama-quantize, the model's name and the repairs, at most
_TENSOR_LINE = re.compile(r"^\[ *\d+/ *\d+\] (\S+) +- \[.*\], type = +(\w+), size = .*?(?:\((\w+)\))?$", re.MULTILINE)


def predicted_sizes(
    stored: TensorMap,
    counts: Iterable[int],
    file_types: Iterable[str],
    gguf_converter: str | Path | None = None,
    companions: Path | None = None,
    keeps_mtp: bool = True,
) -> dict[str, dict[int, int]]:
    """Return the bytes of the file, made with an importance matrix, by type and then by the experts in each layer.

    The converter is started once, so ask for all at once. The other arguments are those of `read_outline`.
    """
    counts, program = list(counts), find_program("llama-quantize")
    sizes: dict[str, dict[int, int]] = {name: {} for name in file_types}
    outline = read_outline(stored, gguf_converter, companions, keeps_mtp)
    with tempfile.TemporaryDirectory() as scratch:
        # Some types take more bits if there is no matrix. What it holds makes no difference.
        write_importance_file(Path(scratch) / IMPORTANCE_NAME, {"unused": (np.ones((1, 1)), np.ones(1))}, 1, 1)
        for asked in {min(count, _MANY_EXPERTS) for count in counts}:
            _write_sparse(path := Path(scratch) / f"{asked}.gguf", outline, asked)
            for file_type, by_count in sizes.items():
                types = _tensor_types(program, path, file_type, outline)
                by_count |= {n: _file_bytes(outline, types, n) for n in counts if min(n, _MANY_EXPERTS) == asked}
    return {file_type: {count: by_count[count] for count in counts} for file_type, by_count in sizes.items()}


def _file_bytes(outline: Outline, types: Mapping[str, str], experts: int) -> int:
    tensors = (_padded(_tensor_bytes(t.with_experts(experts), types[t.name])) for t in outline.tensors)
    return _padded(outline.header_bytes + _ADDED_METADATA_BYTES) + sum(tensors)


def _tensor_bytes(tensor: GgufTensor, dtype: str) -> int:
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
    return math.prod(tensor.shape) // block * block_bytes


def _padded(size: int) -> int:
    return gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT)


def _tensor_types(program: Path, path: Path, file_type: str, outline: Outline) -> dict[str, str]:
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
        size, dtype = _tensor_bytes(tensor, tensor.dtype), gguf.GGMLQuantizationType[tensor.dtype]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("float32"), size, dtype)
        data_bytes += _padded(size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, _padded(path.stat().st_size) + data_bytes)
