"""Compute logits from final states, with the output matrix as a GGUF file stores it."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from winnow.quantise.llama_cpp.files import open_gguf
from winnow.quantise.llama_cpp.names import split_files

_DIVIDE_BY_SCALE = ("granite", "minicpm")  # the starts of these architectures' names; others multiply
_DECODED_ROWS = 4096  # at a time, since decoding takes several times the room of its result


class OutputHead:
    """An OutputHead holds a GGUF file's output matrix in float32, and scales and caps the logits as llama.cpp does."""

    def __init__(self, path: Path, device: torch.device | str = "cpu") -> None:
        reader, *others = map(open_gguf, split_files(path))
        architecture = reader.fields["general.architecture"].contents()

        def setting(name: str) -> float:
            return field.contents() if (field := reader.get_field(f"{architecture}.{name}")) else 0

        tensors = {tensor.name: tensor for part in (reader, *others) for tensor in part.tensors}
        self._matrix = _decoded(tensors.get("output.weight") or tensors["token_embd.weight"]).to(device)
        self._bias = _decoded(tensors["output.bias"]).to(device) if "output.bias" in tensors else None
        scale, self._cap = setting("logit_scale") or 1, setting("final_logit_softcapping")
        self._scale = 1 / scale if architecture.startswith(_DIVIDE_BY_SCALE) else scale

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits for states that have passed the final norm: [T, D] -> [T, vocabulary]."""
        logits = linear(states.to(self._matrix), self._matrix, self._bias) * self._scale
        return (logits / self._cap).tanh() * self._cap if self._cap else logits


def _decoded(tensor: Any) -> Tensor:
    values = np.empty(tuple(reversed(tensor.shape.tolist())), np.float32)
    for start in range(0, len(values), _DECODED_ROWS):
        rows = slice(start, start + _DECODED_ROWS)
        values[rows] = gguf.dequantize(tensor.data[rows], tensor.tensor_type)
    return torch.from_numpy(values)
