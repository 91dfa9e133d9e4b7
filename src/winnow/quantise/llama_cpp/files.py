"""Read GGUF files, and write the small ones: an importance matrix, and a stand-in that loads at once.

This module imports no torch.
"""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np

from winnow.errors import WinnowError, first_line
from winnow.store.files import whole_file

_WIDTH = 32
_NORMS = ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")

Metadata = dict[str, gguf.ReaderField]


# For one of the model's tensors, with M matrices of N inputs: the sums of squared inputs [M, N], and their counts [M].
Entry = tuple[np.ndarray, np.ndarray]


def open_gguf(path: Path, mode: Literal["r", "r+"] = "r") -> gguf.GGUFReader:
    """Return a reader of the file's metadata and tensors, or raise if the file ends before its last tensor does."""
    try:
        return gguf.GGUFReader(path, mode)
    except (OSError, ValueError, IndexError) as error:
        raise WinnowError(
            f"{path} is missing, damaged or cut short ({first_line(error)}). Check the free disk space, delete that "
            "file and run again."
        ) from error


def write_stand_in(path: Path, metadata: Metadata, name: str) -> None:
    """Write a model of one tiny layer of zeros, with the tokenizer and the chat template that `metadata` has."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)  # llama.cpp treats some tokenizers by it
    for key, field in metadata.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_block_count(1)
    writer.add_context_length(256)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (len(metadata["tokenizer.ggml.tokens"].data), _WIDTH)}
    shapes |= dict.fromkeys(_NORMS, (_WIDTH,)) | {f"blk.0.{matrix}": (_WIDTH, _WIDTH) for matrix in _MATRICES}
    for tensor, shape in shapes.items():
        writer.add_tensor(f"{tensor}.weight", np.zeros(shape, np.float32))
    _write(writer)


class _Checked(np.ndarray):
    """An array whose `tofile` raises on a full disk. numpy's loses its last bytes there without a word."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(self.tobytes())


def open_compared(given: str, path: Path) -> gguf.GGUFReader:
    """Open a file of the model that `compare` names so."""
    try:
        return open_gguf(path)
    except WinnowError as error:
        raise WinnowError(
            f"compare={given}: {path.name} is cut short, or is no GGUF file. Download it again, or name another file "
            "or the folder of a transformers checkpoint."
        ) from error


def write_importance_file(path: Path, entries: Mapping[str, Entry], sequences: int, length: int) -> None:
    """Write the entries, by their tensors' names, in the form of `llama-imatrix`.

    `llama-quantize` weighs all inputs alike where a count is 0.
    """
    with whole_file(path) as partial:
        writer = gguf.GGUFWriter(partial, "imatrix")
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", ["Winnow's calibration data"])
        writer.add_uint32("imatrix.chunk_count", sequences)
        writer.add_uint32("imatrix.chunk_size", length)
        for name, (sums, counts) in sorted(entries.items()):
            writer.add_tensor(f"{name}.in_sum2", np.ascontiguousarray(sums, np.float32).view(_Checked))
            writer.add_tensor(f"{name}.counts", np.ascontiguousarray(counts[:, None], np.float32).view(_Checked))
        _write(writer)


def _write(writer: gguf.GGUFWriter) -> None:
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
