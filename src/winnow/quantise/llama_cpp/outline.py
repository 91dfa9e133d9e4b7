"""Ask llama.cpp's converter which tensors it would make of a checkpoint, from the config and the headers alone."""

import json
import math
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFWriter

from winnow.model.architecture.config import with_count
from winnow.model.checkpoint.headers import Header
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.model.tensors.names import SINGLE_FILE
from winnow.quantise.llama_cpp.convert import MMPROJ, converter_command, converter_folder, write_headers
from winnow.quantise.llama_cpp.mtp import converter_input
from winnow.quantise.llama_cpp.tools import OTHER_FORMAT, check_architecture, find_converter, run_tool

_FEW_EXPERTS = (
    16  # the converter's time grows with the number of tensors, and every usual number of groups divides this
)
_NAME_BYTES = 64  # that a file's name adds to a header, at most
_TOKEN_BYTES = 38  # of a token with its merge rule: Granite's take 36
_WITH_EXPERT_AXIS = re.compile(r"_exps\.|\.ffn_gate_inp\.(weight|bias)$|\.exp_probs_b\.")


@dataclass(frozen=True)
class GgufTensor:
    """Describes one tensor of a GGUF file. Its shape is in torch's order, so a matrix's inputs come last."""

    name: str
    shape: tuple[int, ...]
    dtype: str  # ggml's name
    sources: tuple[str, ...]  # the stored tensors that it is made from, where the converter shows them

    @property
    def layer(self) -> int | None:
        return int(self.name.split(".")[1]) if self.name.startswith("blk.") else None

    @property
    def role(self) -> str:
        """Its name without the layer and the ending, such as `ffn_up_exps`."""
        return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", self.name)

    def takes(self, dtype: str) -> bool:
        """Return whether its rows are whole blocks of that type."""
        return self.shape[-1] % GGML_QUANT_SIZES[GGMLQuantizationType[dtype]][0] == 0

    def size_bytes(self, dtype: str) -> int:
        """Return what it takes of a file in that type, with the padding that follows it."""
        block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[dtype]]
        return GGUFWriter.ggml_pad(math.prod(self.shape) // block * block_bytes, GGUF_DEFAULT_ALIGNMENT)

    def with_experts(self, count: int) -> Self:
        return replace(self, shape=(count, *self.shape[1:])) if _WITH_EXPERT_AXIS.search(self.name) else self


@dataclass(frozen=True)
class Outline:
    """Describes a GGUF file without its weights."""

    architecture: str
    header_bytes: int  # with the tokenizer
    settings: list[Any]  # the architecture's metadata, as arguments of `GGUFWriter.add_key_value`
    tensors: list[GgufTensor]
    header: bytes = field(default=b"", repr=False)  # of the file with only a few experts
    data_bytes: int = 0  # of that file

    def write_sparse(self, path: Path) -> None:
        """Write the file with only a few experts, and with zeros for weights, which take no room on disk."""
        path.write_bytes(self.header)
        os.truncate(path, len(self.header) + self.data_bytes)


def read_outline(
    stored: TensorMap, gguf_converter: str | Path | None = None, companions: Path | None = None, keeps_mtp: bool = True
) -> Outline:
    """Return the outline of the file that `convert` would write, or raise the fault that it would meet.

    `companions` is a folder with the model's tokenizer. Without it, the tokenizer's size is estimated, and Gemma
    is refused, since the converter reads its tokenizer to cut the embeddings.
    """
    architecture, answer = stored.architecture, _converter_answer(stored, gguf_converter, companions, keeps_mtp)
    tensors = (GgufTensor(name, tuple(shape), dtype, tuple(parts)) for name, shape, dtype, parts in answer["tensors"])
    return Outline(
        answer["architecture"],
        len(answer["header"]) + (0 if companions else _TOKEN_BYTES * architecture.text_config.vocab_size),
        answer["settings"],
        [tensor.with_experts(architecture.experts) for tensor in tensors],
        answer["header"],
        answer["data_bytes"],
    )


def projector_bytes(stored: TensorMap, gguf_converter: str | Path | None, companions: Path) -> int:
    """Return the most that the model's mmproj file takes, or raise the fault that writing it would meet."""
    answer = _converter_answer(stored, gguf_converter, companions, True, MMPROJ)
    return len(answer["header"]) + _NAME_BYTES + answer["data_bytes"]


def _converter_answer(
    stored: TensorMap, gguf_converter: str | Path | None, companions: Path | None, keeps_mtp: bool, *options: str
) -> dict[str, Any]:
    architecture, converter = stored.architecture, find_converter(gguf_converter)
    check_architecture(converter, architecture.config)
    few = min(architecture.experts, _FEW_EXPERTS)
    config, names, has_mtp = converter_input(stored, keeps_mtp)
    config = with_count(config, architecture.count_keys, few)
    headers = {name: replace(h, shard=SINGLE_FILE) for name, h in _cut_headers(stored, few).items() if name in names}
    trusts_code = architecture.code_folder is not None
    parts = ((part, packed.shape) for packed in stored.tensors.values() for part in packed.stored)
    shapes = tuple((part, tuple(shape)) for part, shape in parts if part.endswith(".weight_shape") and part in headers)
    return _ask_converter(
        converter, json.dumps(config), tuple(headers.items()), shapes, has_mtp, companions, trusts_code, options
    )


def _cut_headers(stored: TensorMap, count: int) -> dict[str, Header]:
    """Return the headers that the checkpoint would have with only its first experts."""
    headers = dict(stored.headers)
    for experts in (experts for roles in stored.experts.values() for experts in roles.values()):
        kept = experts.views(experts.tensor.meta(count))
        for name in experts.views(experts.tensor.meta(stored.architecture.experts)):
            for part in stored.tensors[name].stored:
                if name not in kept:
                    del headers[part]
                elif not experts.is_separate and len(shape := list(headers[part].shape)) > experts.axis:
                    shape[experts.axis] = count
                    headers[part] = replace(headers[part], shape=tuple(shape))
    return headers


@lru_cache(maxsize=8)
def _ask_converter(
    converter: Path,
    config: str,
    headers: tuple[tuple[str, Header], ...],
    shapes: tuple[tuple[str, tuple[int, ...]], ...],
    has_mtp: bool,
    companions: Path | None,
    trusts_code: bool,
    options: tuple[str, ...],
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = converter_folder(Path(scratch), json.loads(config), dict(headers), companions, trusts_code)
        _write_sparse(folder / SINGLE_FILE, dict(headers), dict(shapes))
        output = Path(scratch) / "outline.gguf"
        run_tool(
            [*converter_command("outline", converter, folder, output, dict(headers), has_mtp), *options],
            f"llama.cpp's converter ({converter}) can't convert this model. Set gguf_converter to that of another "
            f"llama.cpp, {OTHER_FORMAT}",
        )
        return json.loads(output.with_suffix(".json").read_bytes()) | {"header": output.read_bytes()}


def _write_sparse(path: Path, headers: Mapping[str, Header], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Write a safetensors file of zeros, which takes no room on disk. Only tensors that hold `shapes` get values."""
    places = write_headers(path, headers)
    with path.open("r+b") as file:
        file.truncate(max(place.stop for place in places.values()))
        for name, shape in shapes.items():
            file.seek(places[name].start)
            file.write(b"".join(size.to_bytes(headers[name].size_bytes // 2, "little") for size in shape[-2:]))
