"""Predict the size of a quantised checkpoint from the original's headers."""

import math

import torch

from winnow.quantise.containers.compressed_tensors.targets import Targets

_ENTRY = len('"":{"dtype":"BF16","shape":[],"data_offsets":[,]},')
_FILE = len('12345678{"__metadata__":{"format":"pt"}}') + 8  # with its padding

_Tensor = tuple[str, torch.dtype, tuple[int, ...]]


def predicted_bytes(targets: Targets, experts: int, keeps_mtp: bool = True) -> int:
    """Return the size of the weights files with `experts` in each layer."""
    tensor_map, total = targets.stored, 0.0
    for layer, matrices in targets.matrices.items():
        if keeps_mtp or layer not in tensor_map.mtp_layers:
            total += _file_bytes(
                [
                    ((name, dtype, shape), experts if matrix.is_routed else 1)
                    for matrix in matrices
                    for name, (dtype, shape) in matrix.stored(experts - 1).items()
                ]
            )
    share = experts / tensor_map.architecture.experts
    kept = [(name, plain) for name, plain in targets.plain.items() if keeps_mtp or name not in tensor_map.mtp_names]
    plain = [((name, plain.dtype, plain.shape), share if plain.is_routed else 1) for name, plain in kept]
    return math.ceil(total + _file_bytes(plain))


def _file_bytes(tensors: list[tuple[_Tensor, float]]) -> float:
    """Return the size of a safetensors file that holds each tensor so many times."""
    data = sum(math.prod(shape) * dtype.itemsize * times for (_, dtype, shape), times in tensors)
    offsets = 2 * len(str(int(data)))
    header = sum(
        (_ENTRY + len(name) + len(",".join(map(str, shape))) + offsets) * max(1, times)
        for (name, _, shape), times in tensors
    )
    return _FILE + header + data
