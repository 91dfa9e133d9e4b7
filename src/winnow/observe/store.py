"""One source's observation on disk."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from winnow.observe.probe import Probe
from winnow.observe.statistics import Statistics
from winnow.tensor_files import read_tensors, write_tensors


def write_observation(path: Path, layers: Mapping[int, tuple[Statistics, Probe]], **record: Any) -> None:
    tensors = {
        f"{kind}.{index}.{name}": tensor
        for index, parts in layers.items()
        for kind, part in zip(("statistics", "probe"), parts, strict=True)
        for name, tensor in vars(part).items()
    }
    write_tensors(path, tensors, **record)


def read_statistics(paths: Sequence[Path], layer: int) -> Statistics:
    """The sum over the sources."""
    return reduce(operator.add, (Statistics(**read_tensors(path, f"statistics.{layer}.")[0]) for path in paths))


def read_probe(paths: Sequence[Path], layer: int) -> Probe:
    return Probe.join([Probe(**read_tensors(path, f"probe.{layer}.")[0]) for path in paths])
