"""Write a GGUF file whose tensors come in any order, and over several attempts. This module imports no torch."""

import math
import os
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from pathlib import Path
from tempfile import NamedTemporaryFile

import gguf
import numpy as np

from winnow.quantise.llama_cpp.convert import Overrides
from winnow.quantise.llama_cpp.outline import GgufTensor
from winnow.store.files import explaining_writes, whole_file


class Draft:
    """A draft has a converted file's metadata and tensors, some in other types, with zeros until they are written."""

    def __init__(self, path: Path, converted: gguf.GGUFReader, types: Mapping[str, str], overrides: Overrides) -> None:
        self._path, self.types, data_bytes = path, types, 0
        self._places: dict[str, tuple[int, int]] = {}  # each tensor's start and its bytes, without the padding
        with explaining_writes(path), NamedTemporaryFile(dir=path.parent, suffix=".partial") as header:
            with closing(gguf.GGUFWriter(header.name, converted.fields["general.architecture"].contents())) as writer:
                _add_metadata(writer, converted, overrides)
                for tensor in map(_described, converted.tensors):
                    dtype = types.get(tensor.name, tensor.dtype)
                    size, kind = tensor.size_bytes(dtype), gguf.GGMLQuantizationType[dtype]
                    writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("float32"), size, kind)
                    self._places[tensor.name] = (
                        data_bytes,
                        math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind)),
                    )
                    data_bytes += size
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_ti_data_to_file()
                writer.write_padding(writer.fout[0], writer.fout[0].tell())  # type: ignore[index]
            self._header = header.read()
        self.size_bytes = len(self._header) + data_bytes

    def is_begun(self) -> bool:
        """Return whether an earlier attempt has left this file, with its header and at its full size."""
        if not self._path.exists() or self._path.stat().st_size != self.size_bytes:
            return False
        with self._path.open("rb") as file:
            return file.read(len(self._header)) == self._header

    def begin(self) -> None:
        with whole_file(self._path) as partial:
            partial.write_bytes(self._header)
            os.truncate(partial, self.size_bytes)

    def read(self, name: str) -> np.ndarray:
        """Return a tensor's bytes, which are mapped from the file."""
        start, size = self._places[name]
        return self._mapped[start : start + size]

    @cached_property
    def _mapped(self) -> np.ndarray:
        return np.memmap(self._path, np.uint8, "r+", len(self._header))

    def write(self, name: str, first_row: int, rows: np.ndarray) -> None:
        """Write the bytes of some of a tensor's rows. A stack's rows are counted through all its matrices."""
        with explaining_writes(self._path), self._path.open("r+b") as file:
            file.seek(len(self._header) + self._places[name][0] + first_row * rows.shape[-1] * rows.itemsize)
            file.write(np.ascontiguousarray(rows).data)

    def flush(self) -> None:
        """Put what is written on the disk, since a part that a crash lost would read as zeros."""
        with explaining_writes(self._path), self._path.open("r+b") as file:
            os.fsync(file.fileno())


def file_type_keys(file_type: str) -> Overrides:
    """Return the metadata that llama-quantize gives a file of that mix."""
    named = gguf.LlamaFileType[f"MOSTLY_{file_type}"]
    return {"general.file_type": int(named), "general.quantization_version": gguf.GGML_QUANT_VERSION}


def _described(tensor: gguf.ReaderTensor) -> GgufTensor:
    return GgufTensor(tensor.name, tuple(reversed(tensor.shape.tolist())), tensor.tensor_type.name, ())


def _add_metadata(writer: gguf.GGUFWriter, converted: gguf.GGUFReader, overrides: Overrides) -> None:
    for key, field in converted.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", *overrides):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in overrides.items():
        writer.add_key_value(
            key, value, gguf.GGUFValueType.BOOL if isinstance(value, bool) else gguf.GGUFValueType.UINT32
        )
