"""One source's observation on disk."""

import operator
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor

from winnow.observe.probe import Probe
from winnow.observe.statistics import Statistics
from winnow.tensor_files import read_tensors


def stored_form(layer: int, statistics: Statistics, probe: Probe) -> dict[str, Tensor]:
    parts = {"statistics": statistics, "probe": probe}
    return {f"{kind}.{layer}.{name}": tensor for kind, part in parts.items() for name, tensor in vars(part).items()}


def read_statistics(paths: Sequence[Path], layer: int) -> Statistics:
    """The sum over the sources."""
    return reduce(operator.add, (Statistics(**read_tensors(path, f"statistics.{layer}.")[0]) for path in paths))


def read_max_activations(paths: Sequence[Path], layer: int) -> Tensor:
    return torch.stack([read_tensors(path, f"statistics.{layer}.")[0]["max_activation"] for path in paths]).amax(0)


def read_probe(paths: Sequence[Path], layer: int) -> Probe:
    return Probe.join([Probe(**read_tensors(path, f"probe.{layer}.")[0]) for path in paths])
