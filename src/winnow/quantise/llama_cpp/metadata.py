"""Read a GGUF file's metadata, and copy its tokenizer into a model that loads at once. This module imports no torch."""

from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from winnow.errors import WinnowError, first_line

_WIDTH = 32
_NORMS = ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")

Metadata = dict[str, gguf.ReaderField]


def read_metadata(path: Path) -> Metadata:
    """Return a file's metadata, or raise if the file ends before its last tensor does."""
    try:
        return gguf.GGUFReader(path).fields
    except (OSError, ValueError, IndexError) as error:
        raise WinnowError(
            f"{path} is missing or cut short ({first_line(error)}). Check the free disk space, delete that file and "
            "run again."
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
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
