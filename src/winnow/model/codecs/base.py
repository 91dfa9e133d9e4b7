"""Define what all codecs share: each stores a matrix as several tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from winnow.model.checkpoint.headers import Header

Headers = Mapping[str, Header]

FLOATS = ("F32", "BF16", "F16")


@dataclass(frozen=True)
class Packed:
    """A Packed gives the shape of one of the model's tensors, and the stored tensors that hold it."""

    shape: tuple[int, ...]
    parts: tuple[str, ...]  # the arguments of `codec.decode`
    codec: "Codec | None" = None
    attached: tuple[str, ...] = ()  # not decoded, but kept or removed with the matrix, as its activation scales are
    shared: tuple[str, ...] = ()  # those of a stack's tensors that have no expert axis

    @property
    def stored(self) -> tuple[str, ...]:
        return self.parts + self.attached


class Codec(ABC):
    """A codec recognises a matrix among a checkpoint's tensors, and decodes it."""

    name: str
    description: str  # for the message when no codec fits

    @abstractmethod
    def describe(self, name: str, headers: Headers) -> tuple[str, Packed] | None:
        """Return the unquantised name and the parts of a matrix or a stack, if `name` holds its values this way."""

    @abstractmethod
    def decode(self, *parts: Tensor) -> Tensor:
        """Return one matrix, in float32."""


def is_stored(headers: Headers, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> bool:
    """Return whether there is such a tensor, of one of these types and one of these shapes."""
    return name in headers and headers[name].dtype in dtypes and headers[name].shape in shapes


def named_after(matrix: str, ending: str, headers: Headers) -> str:
    """Return the name of a matrix's scale. Where a name does not end in `weight`, ModelOpt adds that.

    An ending with a dot, such as DeepSeek-V4's `.scale`, takes the place of `.weight`.
    """
    if ending.startswith("."):
        return matrix.removesuffix(".weight") + ending
    longer = f"{matrix}_weight{ending}"
    return longer if longer in headers else matrix + ending


def one_each(stack: list[int]) -> list[tuple[int, ...]]:
    """Return the shapes in which a tensor may hold one number for each matrix, or one for the whole stack."""
    return [(), (1,), (*stack,), (*stack, 1), (*stack, 1, 1)]


def pieces(length: int, size: int | None) -> int:
    """Return how many blocks or groups cover a length. The last may be partial, and None is the whole length."""
    return -(-length // size) if size else 1
