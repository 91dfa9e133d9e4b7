"""One source's observation on disk."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor

from winnow.observe.probe import Probe
from winnow.observe.statistics import Statistics
from winnow.tensor_files import read_tensors

Weighted = Mapping[Path, float]  # a source's file -> how many times its tokens count


def stored_form(layer: int, statistics: Statistics, probe: Probe) -> dict[str, Tensor]:
    parts = {"statistics": statistics, "probe": probe}
    return {f"{kind}.{layer}.{name}": tensor for kind, part in parts.items() for name, tensor in vars(part).items()}


def read_statistics(sources: Weighted, layer: int) -> Statistics:
    """Their weighted sum."""
    return reduce(operator.add, (_statistics(path, layer).times(weight) for path, weight in sources.items()))


def read_routed(sources: Weighted, layer: int) -> list[int]:
    """The tokens that each expert really saw, whatever they count for."""
    return torch.stack([_statistics(path, layer).count for path in sources]).sum(0).tolist()


def read_probe(sources: Weighted, layer: int) -> Probe:
    probes = ((Probe(**read_tensors(path, f"probe.{layer}.")[0]), weight) for path, weight in sources.items())
    return Probe.join([replace(probe, weight=probe.weight * weight) for probe, weight in probes])


def _statistics(path: Path, layer: int) -> Statistics:
    return Statistics(**read_tensors(path, f"statistics.{layer}.")[0])
