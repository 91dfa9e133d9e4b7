"""Define a matrix to quantise. A container lists these, and rounding knows nothing else of it."""

from dataclasses import dataclass

from winnow.model.checkpoint.stored_experts import renumbered
from winnow.model.codecs.grid import GridCodec, Stored

EXPERT_ROLES = ("gate_up", "down")


@dataclass(frozen=True)
class Matrix:
    """A matrix is quantised whole, and stored under one name or, for gate and up, in halves under two."""

    source: str  # an expert role, or else the stored name
    path: str  # of its tensor within the decoder layer
    modules: tuple[str, ...]  # the stored names less `.weight`; those of expert 0
    shape: tuple[int, int]  # of each part
    factor: float  # by which it is multiplied first
    codec: GridCodec

    @property
    def is_routed(self) -> bool:
        return self.source in EXPERT_ROLES

    def modules_of(self, expert: int) -> tuple[str, ...]:
        return tuple(renumbered(name, expert) for name in self.modules) if self.is_routed else self.modules

    def stored(self, expert: int) -> Stored:
        """Describe the tensors that hold it, by their whole names."""
        leaves = self.codec.stored(*self.shape)
        return {f"{module}.{leaf}": form for module in self.modules_of(expert) for leaf, form in leaves.items()}
