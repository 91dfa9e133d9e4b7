"""Name one source's statistics and probe for storage, and read them back."""

import operator
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor

from winnow.engine.devices import float64_device
from winnow.model.tensors.files import read_tensors
from winnow.prune.observe.probe import Probe
from winnow.prune.observe.statistics import Statistics

SourceFiles = Mapping[Path, float]  # a source's file -> how many times its tokens count


def stored_form(layer: int, statistics: Statistics, probe: Probe, prefix: str = "") -> dict[str, Tensor]:
    parts = {f"{prefix}statistics": statistics, f"{prefix}probe": probe}
    return {f"{kind}.{layer}.{name}": tensor for kind, part in parts.items() for name, tensor in vars(part).items()}


def parsed_form(
    tensors: Mapping[str, Tensor], layer: int, prefix: str, device: torch.device
) -> tuple[Statistics, Probe]:
    """Return what `stored_form` was given, with each tensor where observing on `device` leaves it."""
    sums = {field.name: tensors[f"{prefix}statistics.{layer}.{field.name}"] for field in fields(Statistics)}
    probe = Probe(*(tensors[f"{prefix}probe.{layer}.{field.name}"] for field in fields(Probe)))
    statistics = Statistics(**{name: tensor.to(float64_device(device)) for name, tensor in sums.items()})
    return statistics, replace(probe.to(device), weight=probe.weight)


def read_statistics(sources: SourceFiles, layer: int) -> Statistics:
    """Return the weighted sum of the sources' statistics."""
    return reduce(operator.add, (_statistics(path, layer).times(weight) for path, weight in sources.items()))


def read_routed(sources: SourceFiles, layer: int) -> list[int]:
    """Return the tokens that each expert really saw, whatever they count for."""
    return torch.stack([_statistics(path, layer).count for path in sources]).sum(0).tolist()


def read_probe(sources: SourceFiles, layer: int) -> Probe:
    probes = ((Probe(**read_tensors(path, f"probe.{layer}.")[0]), weight) for path, weight in sources.items())
    return Probe.join([replace(probe, weight=probe.weight * weight) for probe, weight in probes])


def _statistics(path: Path, layer: int) -> Statistics:
    return Statistics(**read_tensors(path, f"statistics.{layer}.")[0])
