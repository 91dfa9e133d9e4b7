"""Carry a batch of sequences from one layer to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from winnow.data.tokens import Tokens
from winnow.engine.offload import Offloaded, OffloadStore
from winnow.model.tensors.transfer import to_device


@dataclass(frozen=True)
class Batch:
    """A batch holds some sequences of one source, between two layers."""

    source: int
    first: int  # of the source's sequences
    tokens: Tokens  # on the host, so that nothing waits for the device to tell where padding is
    ids: Tensor  # [sequences, length]
    mask: Tensor  # [sequences, length], true where there is no padding
    real: Tensor  # [T], those places of the flattened mask
    outputs: tuple[Offloaded | None, ...] = ()  # of the last layer that ran
    depth: int = 0  # the layers that it has passed
    is_finite: Tensor | None = None  # after each layer of the last run

    @classmethod
    def of(cls, source: int, first: int, tokens: Tokens, device: torch.device) -> Self:
        """Return a batch that has passed no layer yet."""
        mask = tokens.attention_mask.bool()
        on_host = tokens.input_ids, mask, mask.flatten().nonzero()[:, 0]
        ids, mask, real = (to_device(tensor, device) for tensor in on_host)
        return cls(source, first, tokens, ids, mask, real)

    @property
    def is_padded(self) -> bool:
        return len(self.real) < self.mask.numel()

    @property
    def hidden(self) -> Tensor:
        """Return the residual stream: [sequences, length, D]."""
        assert self.outputs[0] is not None
        return self.outputs[0].get().to(self.ids.device)

    def without_padding(self, values: Tensor) -> Tensor:
        """Return the values of the tokens that are not padding: [sequences, length, ...] -> [T, ...]."""
        return values.flatten(0, 1).index_select(0, self.real)

    def part_of(self, values: Tensor) -> Tensor:
        """Return this batch's share of a value for each of its source's tokens, on its device: [sequences, length]."""
        return to_device(values[self.first : self.first + len(self.ids), : self.ids.shape[1]], self.ids.device)

    def piece(self, start: int, count: int) -> Self:
        """Return a batch of some of the sequences, which shares this one's memory."""
        rows = slice(start, start + count)

        def cut(stored: Offloaded) -> Offloaded:
            tensor = stored.get().unflatten(0, (len(self.ids), -1))[rows].flatten(0, 1)
            return Offloaded(tensor.shape, tensor.dtype, stored.tier, tensor)

        outputs = tuple(None if stored is None else cut(stored) for stored in self.outputs)
        return replace(self.of(self.source, self.first + start, self.tokens[rows], self.ids.device), outputs=outputs)

    def from_pieces(self, pieces: Sequence[Self], offload: OffloadStore) -> Self:
        """Return this batch, with what its pieces have become."""
        outputs = zip(*(piece.outputs for piece in pieces), strict=True)
        joined = tuple(None if parts[0] is None else offload.join(parts) for parts in outputs)
        finite = [piece.is_finite for piece in pieces if piece.is_finite is not None]
        return replace(self, outputs=joined, depth=pieces[0].depth, is_finite=torch.stack(finite).all(0))
