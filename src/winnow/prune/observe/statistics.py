"""Sum one layer's statistics per expert, so that sources and batches combine in any order."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from winnow.engine.devices import float64_device


@dataclass(frozen=True)
class Statistics:
    """Holds sums over each expert's routed tokens, with f its output and g its gate. Each is [E] unless noted."""

    count: Tensor
    gate_sum: Tensor  # Σ g
    norm_sum: Tensor  # Σ ‖f‖
    gated_norm_sum: Tensor  # Σ g ‖f‖
    gated_energy_sum: Tensor  # Σ g² ‖f‖²
    output_sum: Tensor  # Σ f, [E, D]
    max_activation: Tensor  # max |f|, over tokens and coordinates

    @classmethod
    def of_pairs(cls, bucket: Tensor, gate: Tensor, norm: Tensor, largest: Tensor, output_sum: Tensor) -> Self:
        """Add up the routed pairs, given each one's expert (E for padding), g, ‖f‖ and max |f|, and Σ f [E, D]."""
        experts, device = len(output_sum), float64_device(bucket.device)
        bucket, largest, gate, norm = (
            bucket.to(device),
            largest.to(device),
            gate.to(device).double(),
            norm.to(device).double(),
        )
        terms = torch.stack([torch.ones_like(gate), gate, norm, gate * norm, (gate * norm) ** 2], 1)
        count, *sums = (
            terms.new_zeros(experts + 1, terms.shape[1]).index_add_(0, bucket, terms)[:experts].T.contiguous()
        )
        maxima = largest.new_zeros(experts + 1).scatter_reduce_(0, bucket, largest, "amax")[:experts]
        return cls(*(count.long(), *sums, output_sum.to(device).double(), maxima))

    def cpu(self) -> Self:
        return type(self)(**{name: tensor.cpu() for name, tensor in vars(self).items()})

    def times(self, weight: float) -> Self:
        """Return the statistics as if each token had been seen `weight` times."""
        sums = {field.name: getattr(self, field.name).double() * weight for field in fields(self)}
        return type(self)(**sums | {"max_activation": self.max_activation})

    def __add__(self, other: Self) -> Self:
        sums = {field.name: getattr(self, field.name) + getattr(other, field.name) for field in fields(self)}
        return type(self)(**sums | {"max_activation": self.max_activation.maximum(other.max_activation)})
