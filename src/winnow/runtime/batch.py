"""Sequences on their way through a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from winnow.runtime.offload import Offloaded, OffloadStore


@dataclass(frozen=True)
class Batch:
    """Some sequences of one source, between two layers."""

    source: int
    first: int  # of the source's sequences
    ids: Tensor  # [sequences, length]
    mask: Tensor  # [sequences, length], true where there is no padding
    is_padded: bool
    outputs: tuple[Offloaded | None, ...] = ()  # of the last layer that ran
    is_finite: Tensor | None = None  # after each layer of the last run

    @property
    def hidden(self) -> Tensor:
        """The residual stream: [sequences, length, D]."""
        assert self.outputs[0] is not None
        return self.outputs[0].get().to(self.ids.device)

    def piece(self, start: int, count: int) -> Self:
        rows = slice(start, start + count)

        def cut(held: Offloaded) -> Offloaded:
            tensor = held.get().unflatten(0, (len(self.ids), -1))[rows].flatten(0, 1)
            return Offloaded(tensor.shape, tensor.dtype, tensor)

        outputs = tuple(held and cut(held) for held in self.outputs)
        return replace(self, first=self.first + start, ids=self.ids[rows], mask=self.mask[rows], outputs=outputs)

    def from_pieces(self, pieces: Sequence[Self], offload: OffloadStore) -> Self:
        """This batch, with what its pieces have become."""
        outputs = zip(*(piece.outputs for piece in pieces), strict=True)
        joined = tuple(own[0] and offload.join(own, self.ids.device) for own in outputs)
        finite = [piece.is_finite for piece in pieces if piece.is_finite is not None]
        return replace(self, outputs=joined, is_finite=torch.stack(finite).all(0))


def stored_streams(batches: Sequence[Batch]) -> dict[str, Offloaded]:
    absent = Offloaded((), torch.bool, torch.tensor(False))
    return {
        f"stream.{n}.{place}": held or absent for n, own in enumerate(batches) for place, held in enumerate(own.outputs)
    }


def with_streams(batches: Sequence[Batch], tensors: Mapping[str, Tensor], offload: OffloadStore) -> list[Batch]:
    """The inverse of `stored_streams`."""
    places = range(sum(name.startswith("stream.0.") for name in tensors))

    def restored(number: int, batch: Batch) -> Batch:
        stored = (tensors[f"stream.{number}.{place}"] for place in places)
        outputs = (offload.put(own.to(batch.ids.device, copy=True)) if own.ndim else None for own in stored)
        return replace(batch, outputs=tuple(outputs))

    return [restored(*pair) for pair in enumerate(batches)]
