"""Draw the probe: a seeded sample of a layer's inputs, for methods that need unrouted experts' outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor

_MOST_STARTS = 1 / 32  # of the probe


@dataclass(frozen=True)
class Probe:
    """A probe holds the sampled tokens of one layer."""

    inputs: Tensor  # [T, D], as the experts get them
    logits: Tensor  # [T, E], the router's
    stream_norm: Tensor  # [T], of the residual stream after the layer
    weight: Tensor  # [T], how many calibration tokens each stands for

    @classmethod
    def join(cls, probes: Sequence[Self]) -> Self:
        return cls(*(torch.cat([getattr(probe, field.name) for probe in probes]) for field in fields(cls)))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(tensor.to(device) for tensor in vars(self).values()))


def probe_weights(mask: Tensor, size: int, seed: int) -> Tensor:
    """Choose `size` tokens from the attention mask alone, so that batching can't change the choice.

    Returns how many tokens each position stands for, zero where it is not chosen. First tokens are drawn apart:
    they are few, and their huge activations decide which experts a model can't lose.
    """
    real = mask.bool()
    starts = real & (real.cumsum(1) == 1)
    random = np.random.RandomState(seed)
    weights = torch.zeros(mask.numel())
    start_count = min(len(mask), max(int(size * _MOST_STARTS), size - int((real & ~starts).sum())))
    for stratum, count in ((starts, start_count), (real & ~starts, size - start_count)):
        places = stratum.flatten().nonzero()[:, 0]
        chosen = places[random.permutation(len(places))[:count]]
        weights[chosen] = len(places) / max(1, len(chosen))
    return weights.view(mask.shape)
