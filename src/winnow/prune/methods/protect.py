"""Find the super experts: the few whose huge activations a model can't do without (arXiv 2507.23279)."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor


def protected_experts(
    max_activations: Mapping[int, Tensor], depth: int, protect: Literal["none", "super", "outliers"]
) -> dict[int, Tensor]:
    """Return, by decoder layer index, a mask of the experts that must stay.

    An outlier exceeds both the 99.5th percentile and a tenth of the maximum of all layers' experts. A super expert is
    an outlier in the first three quarters of the model's `depth` layers.
    """
    pooled = torch.cat(list(max_activations.values())).double()
    threshold = torch.maximum(pooled.quantile(0.995), pooled.max() / 10)
    end = {"none": 0, "super": depth * 3 / 4, "outliers": depth}[protect]
    return {layer: (largest > threshold) & (layer < end) for layer, largest in max_activations.items()}
