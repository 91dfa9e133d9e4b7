"""Scores that judge each expert alone; the lowest are removed.

For an expert, n is the number of tokens routed to it, and sums run over those tokens. f is its output before
the gate, and g the gate that the model applied. An expert that was never routed to scores 0.
"""

from torch import Tensor

from winnow.observe.statistics import Statistics


def reap(statistics: Statistics) -> Tensor:
    """(1/n) Σ g ‖f‖. REAP, arXiv 2510.13999."""
    return statistics.gated_norm_sum / statistics.count.clamp(min=1)


def frequency(statistics: Statistics) -> Tensor:
    """n. A baseline of arXiv 2510.13999."""
    return statistics.count.double()
