"""Define a matrix to quantise. A container lists these, and rounding knows nothing else of it."""

from dataclasses import dataclass

from winnow.model.checkpoint.stored_experts import renumbered
from winnow.model.codecs.grid import GridCodec, Stored

EXPERT_ROLES = ("gate_up", "down")


@dataclass(frozen=True)
class Matrix:
    """A matrix is stored under one name or, for gate and up, in halves under two."""

    source: str  # an expert role, or else the stored name
    path: str  # of its tensor within the decoder layer
    modules: tuple[str, ...]  # the stored names less `.weight`; those of expert 0
    shape: tuple[int, int]  # of each part
    factor: float  # by which it is multiplied first
    codec: GridCodec
    is_whole: bool = (
        False  # its names hold all experts in a stack, and its tensors can be joined from those of its rows
    )

    @property
    def is_routed(self) -> bool:
        return self.source in EXPERT_ROLES

    def copies(self, experts: int) -> int:
        """Return how many experts have tensors of their own."""
        return experts if self.is_routed and not self.is_whole else 1

    def modules_of(self, expert: int) -> tuple[str, ...]:
        is_apart = self.is_routed and not self.is_whole
        return tuple(renumbered(name, expert) for name in self.modules) if is_apart else self.modules

    def stored(self, expert: int, experts: int) -> Stored:
        """Describe the tensors that hold one of so many experts, by their whole names."""
        stack = (experts,) if self.is_routed and self.is_whole else ()
        leaves = {leaf: (dtype, (*stack, *shape)) for leaf, (dtype, shape) in self.codec.stored(*self.shape).items()}
        return {f"{module}.{leaf}": form for module in self.modules_of(expert) for leaf, form in leaves.items()}
