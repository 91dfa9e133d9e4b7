"""Choose which parts of a compressed-tensors checkpoint get 8 bits in place of 4, within a budget of bytes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from winnow.quantise.allocate import Option, allocate, expert_matrix
from winnow.quantise.containers.targets import Targets

_HEADER_BYTES = 8  # by which a module's entries may grow, with larger shapes and offsets


class Part(NamedTuple):
    """A layer's routed experts, which vLLM gives one scheme, or else all its other matrices."""

    layer: int
    is_routed: bool


def added_bytes(targets: Targets, experts: int) -> dict[Part, int]:
    """Return what 8 bits add to each part that may have them, with so many experts in a layer.

    Layers for multi-token prediction may not, since they change no answer.
    """
    added = dict[Part, int]()
    for layer in targets.matrices.keys() - set(targets.stored.mtp_layers):
        for matrix in targets.matrices[layer]:
            part, modules = Part(layer, matrix.is_routed), len(matrix.modules) * (experts if matrix.is_routed else 1)
            added[part] = added.get(part, 0) + modules * (math.prod(matrix.shape) // 2 + _HEADER_BYTES)
    return added


def wide_parts(targets: Targets, budget: int, sensitivities: Mapping[str, float]) -> list[Part]:
    """Return the parts in which 8 bits save most. Beside the error of 4 bits, that of 8 is next to none."""
    architecture = targets.stored.architecture

    def sensitivity(part: Part) -> float:
        dense = (matrix.path.removesuffix(".weight") for matrix in targets.matrices[part.layer] if not matrix.is_routed)
        names = [f"{architecture.stack}.{part.layer}.{path}" for path in dense]
        routed = [expert_matrix(part.layer, role) for role in ("gate", "up", "down")]
        return sum(sensitivities.get(name, 0) for name in (routed if part.is_routed else names))

    added = added_bytes(targets, architecture.experts)
    options = {part: [Option("narrow", 0, sensitivity(part)), Option("wide", size, 0)] for part, size in added.items()}
    chosen = allocate(options, budget - targets.predicted_bytes(architecture.experts))
    return sorted(part for part, option in chosen.items() if option.size_bytes)
