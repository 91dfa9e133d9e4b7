"""Score each expert alone. Those with the lowest scores are removed.

For an expert, n is the number of tokens routed to it, and sums run over those tokens. f is its output before
the gate, and g the gate that the model applied. An expert that was never routed to scores 0.
"""

import numpy as np
import torch
from torch import Tensor

from winnow.prune.methods.evidence import Evidence
from winnow.prune.methods.layer_error import LayerError


def reap(evidence: Evidence) -> Tensor:
    """Return (1/n) Σ g ‖f‖. REAP, arXiv 2510.13999."""
    return _mean(evidence.statistics.gated_norm_sum, evidence)


def frequency(evidence: Evidence) -> Tensor:
    """Return n. A baseline of arXiv 2510.13999."""
    return evidence.statistics.count.double()


def ean_sum(evidence: Evidence) -> Tensor:
    """Return Σ ‖f‖, the expert activation norm. A baseline of arXiv 2510.13999."""
    return evidence.statistics.norm_sum


def ean_mean(evidence: Evidence) -> Tensor:
    """Return (1/n) Σ ‖f‖. From the code of arXiv 2510.13999."""
    return _mean(evidence.statistics.norm_sum, evidence)


def weighted_ean_sum(evidence: Evidence) -> Tensor:
    """Return Σ g ‖f‖. From the code of arXiv 2510.13999."""
    return evidence.statistics.gated_norm_sum


def weighted_frequency_sum(evidence: Evidence) -> Tensor:
    """Return Σ g. From the code of arXiv 2510.13999."""
    return evidence.statistics.gate_sum


def ean_ca(evidence: Evidence) -> Tensor:
    """Return ‖(1/n) Σ f‖, the norm of the characteristic activation. From the code of arXiv 2510.13999."""
    return _mean(evidence.statistics.output_sum.norm(dim=1), evidence)


def max_activations(evidence: Evidence) -> Tensor:
    """Return max |f|, over tokens and coordinates. The code of arXiv 2510.13999 takes the signed maximum."""
    return evidence.statistics.max_activation.double()


def weighted_energy(evidence: Evidence) -> Tensor:
    """Return Σ g² ‖f‖². arXiv 2606.15716."""
    return evidence.statistics.gated_energy_sum


def razor(evidence: Evidence) -> Tensor:
    """Return √((1/n) Σ ‖Δy‖²) on the probe. arXiv 2609.30465.

    Δy is the change in the layer's output when this expert alone is deleted and the router picks again.
    """
    error = LayerError(evidence.probed, evidence.routing)
    errors = error.without_each(error.everyone)
    routed = torch.zeros_like(errors).scatter(1, error.original_index, 1.0) * evidence.probed.share[:, None]
    return ((routed * errors).sum(0) / routed.sum(0)).nan_to_num(0.0).sqrt()


def random(evidence: Evidence) -> Tensor:
    """Return seeded uniform scores, as a control."""
    count = evidence.statistics.count
    return torch.from_numpy(np.random.RandomState(evidence.seed).rand(len(count))) * (count > 0)


def _mean(total: Tensor, evidence: Evidence) -> Tensor:
    return total / evidence.statistics.count.double().where(evidence.statistics.count > 0, 1)
