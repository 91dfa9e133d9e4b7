"""List what a checkpoint of safetensors files stores once Winnow has rounded it, and add up its size, from headers."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from winnow.errors import WinnowError
from winnow.model.architecture.config import Config, sections
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.model.codecs.base import FLOATS
from winnow.model.tensors.names import DTYPES
from winnow.quantise.containers.base import Format
from winnow.quantise.matrix import EXPERT_ROLES, Matrix

_CACHE_SCALE = re.compile(r"\.(q|k|v|kv|prob)_(scale|zero_point)$")
_ENTRY = len('"":{"dtype":"BF16","shape":[],"data_offsets":[,]},')
_FILE = len('12345678{"__metadata__":{"format":"pt"}}') + 8  # with its padding

_Tensor = tuple[str, torch.dtype, tuple[int, ...]]


@dataclass(frozen=True)
class Plain:
    """Describes a tensor that is stored unquantised."""

    source: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    factor: float
    is_routed: bool  # it shrinks with the number of experts


class Targets(ABC):
    """Targets lists a checkpoint's tensors under their stored names, and refuses a model that can't take the format."""

    matrices: dict[int, list[Matrix]]  # by layer. No token reaches those beyond the decoder's.
    plain: dict[str, Plain]
    runtimes: list[str]

    def __init__(self, stored: TensorMap, format: Format) -> None:
        self.stored, self.format, experts = stored, format, stored.architecture.experts_module
        if experts.is_transposed or not experts.is_concatenated:
            self._refuse(
                f"has its experts transposed or interleaved, which Winnow can't write as {format.container.name}"
            )
        headers = [stored.headers[name] for name, packed in stored.tensors.items() if not packed.codec]
        largest = max((header for header in headers if header.dtype in FLOATS), key=lambda h: math.prod(h.shape))
        self.dtype: torch.dtype = getattr(torch, DTYPES[largest.dtype][0])  # the model's, which its scales get

    @abstractmethod
    def spend(self, budget: int, sensitivities: Mapping[str, float]) -> None:
        """Choose the matrices' codecs within so many bytes, for a format that fills a budget."""

    @abstractmethod
    def config(self) -> Config:
        """Return the checkpoint's config.json."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """Return what winnow.json says of the codecs."""

    def predicted_bytes(self, experts: int, keeps_mtp: bool = True) -> int:
        """Return the size of the weights files with `experts` in each layer."""
        stored, total = self.stored, 0.0
        for layer, matrices in self.matrices.items():
            if keeps_mtp or layer not in stored.mtp_layers:
                total += _file_bytes(
                    [
                        ((name, dtype, shape), matrix.copies(experts))
                        for matrix in matrices
                        for name, (dtype, shape) in matrix.stored(experts - 1, experts).items()
                    ]
                )
        share = experts / stored.architecture.experts
        kept = [(name, plain) for name, plain in self.plain.items() if keeps_mtp or name not in stored.mtp_names]
        plain = [((name, plain.dtype, plain.shape), share if plain.is_routed else 1) for name, plain in kept]
        return math.ceil(total + _file_bytes(plain))

    def _refuse(self, reason: str, remedy: str = "Choose a llama.cpp type, or format=source") -> NoReturn:
        raise WinnowError(
            f"format={self.format.name}: this model ({self.stored.architecture.model_type}) {reason}. {remedy}."
        )

    def _unquantised_config(self) -> Config:
        """Return a copy of the original's config, without its format."""
        config = dict(self.stored.architecture.config)
        if "text_config" in config:
            config["text_config"] = dict(config["text_config"])
        for section in sections(config):
            for key in ("quantization_config", "compression_config", "expert_dtype"):
                section.pop(key, None)
        return config

    def _untaken(self) -> Iterator[Plain]:
        """Yield the original's tensors that none of `matrices` holds."""
        stored, count = self.stored, self.stored.architecture.experts
        taken = {matrix.source for matrices in self.matrices.values() for matrix in matrices}
        for roles in stored.experts.values():
            taken.update(name for role in EXPERT_ROLES for name in roles[role].views(roles[role].tensor.meta(count)))
        routed = {name for layer in stored.experts for name in stored.expert_names(layer)}
        for source, packed in stored.tensors.items():
            if source not in taken and not _CACHE_SCALE.search(source):
                dtype = self.dtype if packed.codec else getattr(torch, DTYPES[stored.headers[source].dtype][0])
                yield Plain(source, dtype, packed.shape, 1.0, source in routed)


def _file_bytes(tensors: list[tuple[_Tensor, float]]) -> float:
    """Return the size of a safetensors file that holds each tensor so many times."""
    data = sum(math.prod(shape) * dtype.itemsize * times for (_, dtype, shape), times in tensors)
    offsets = 2 * len(str(int(data)))
    header = sum(
        (_ENTRY + len(name) + len(",".join(map(str, shape))) + offsets) * max(1, times)
        for (name, _, shape), times in tensors
    )
    return _FILE + header + data
