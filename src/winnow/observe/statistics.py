"""Per-expert statistics of one layer. They add up, so sources and batches combine in any order."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Statistics:
    """Over the tokens routed to each expert, with f its output and g its gate. Each is [E] unless noted."""

    count: Tensor
    gate_sum: Tensor  # Σ g
    norm_sum: Tensor  # Σ ‖f‖
    gated_norm_sum: Tensor  # Σ g ‖f‖
    gated_energy_sum: Tensor  # Σ g² ‖f‖²
    output_sum: Tensor  # Σ f, [E, D]
    max_activation: Tensor  # max |f|, over tokens and coordinates

    @classmethod
    def of_batch(cls, outputs: Tensor, index: Tensor, gates: Tensor, mask: Tensor, experts: int) -> Self:
        """From outputs [T, K, D], index and gates [T, K], and a mask [T] that is false on padding."""
        # Padding goes to an extra bucket, since selecting the other rows would make the host wait.
        bucket = index.masked_fill(~mask[:, None], experts).flatten()
        outputs = outputs.flatten(0, 1).float()
        norm, gate = outputs.norm(dim=-1).double(), gates.flatten().double()

        def total(values: Tensor) -> Tensor:
            return values.new_zeros(experts + 1, *values.shape[1:]).index_add_(0, bucket, values)[:experts]

        largest = torch.maximum(outputs.amax(-1), -outputs.amin(-1))
        return cls(
            count=total(torch.ones_like(bucket)),
            gate_sum=total(gate),
            norm_sum=total(norm),
            gated_norm_sum=total(gate * norm),
            gated_energy_sum=total((gate * norm) ** 2),
            output_sum=total(outputs).double(),
            max_activation=largest.new_zeros(experts + 1).scatter_reduce_(0, bucket, largest, "amax")[:experts],
        )

    def times(self, weight: float) -> Self:
        """As if each token had been seen `weight` times."""
        sums = {field.name: getattr(self, field.name).double() * weight for field in fields(self)}
        return type(self)(**sums | {"max_activation": self.max_activation})

    def __add__(self, other: Self) -> Self:
        sums = {field.name: getattr(self, field.name) + getattr(other, field.name) for field in fields(self)}
        return type(self)(**sums | {"max_activation": self.max_activation.maximum(other.max_activation)})
