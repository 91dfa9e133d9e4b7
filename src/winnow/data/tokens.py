"""Read and write token files, and cut batches from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from winnow.model.tensors.files import read_tensors, write_tensors


@dataclass(frozen=True)
class Tokens:
    input_ids: Tensor  # [sequences, length], padded on the right
    attention_mask: Tensor

    @classmethod
    def padded(cls, sequences: Sequence[Sequence[int]], length: int, pad_id: int) -> Self:
        input_ids = torch.full((len(sequences), length), pad_id)
        attention_mask = torch.zeros_like(input_ids)
        for row, ids in enumerate(sequences):
            input_ids[row, : len(ids)] = torch.tensor(ids)
            attention_mask[row, : len(ids)] = 1
        return cls(input_ids, attention_mask)

    @classmethod
    def load(cls, path: Path) -> Self:
        tensors = read_tensors(path)[0]
        return cls(tensors["input_ids"], tensors["attention_mask"])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(torch.cat([part.input_ids for part in parts]), torch.cat([part.attention_mask for part in parts]))

    def save(self, path: Path, **record: Any) -> None:
        write_tensors(path, vars(self), **record)

    @property
    def count(self) -> int:
        """Return the number of tokens that are not padding."""
        return int(self.attention_mask.sum())

    def __len__(self) -> int:
        return len(self.input_ids)

    def __getitem__(self, sequences: slice | Tensor) -> Self:
        return type(self)(self.input_ids[sequences], self.attention_mask[sequences])

    def split(self, most_tokens: int) -> Iterator[Self]:
        """Yield consecutive batches of one or more whole sequences, less the padding that a batch's sequences share."""
        step = max(1, most_tokens // self.input_ids.shape[1])
        for ids, mask in zip(self.input_ids.split(step), self.attention_mask.split(step), strict=True):
            length = int(mask.any(0).nonzero().max()) + 1
            yield type(self)(ids[:, :length], mask[:, :length])
