"""The hardware that a run is planned for, and what one job needs of it.

Memory figures come from each package's `memory`, by which the jobs also choose where to keep their tensors.
"""

import math
from dataclasses import dataclass, replace

from winnow.engine.budget import Machine, Needs
from winnow.evaluate.memory import generation_needs
from winnow.model.architecture.layout import Layout
from winnow.model.architecture.split import NODE_GPUS

CACHE_ROOM = 1.2  # a job gets this many times the least that its model needs, so that the cache holds many answers

_MOST_FULL = 0.9  # of each device's memory, where a model spreads over several
_BYTES_PER_MINUTE = 10e9  # read from a shared file system
_FLOPS = 5e13  # a cautious figure for one GPU; a job that runs out of time goes on from where it was
_CPU_SLOWDOWN = 100
_CORES_PER_GPU = 4


@dataclass(frozen=True)
class Hardware:
    machine: Machine  # one device and its host
    gpus: int  # of this host; 0 where there are none or they can't be counted, as on a cluster
    is_measured: bool  # false where the device's memory is only assumed
    on_cluster: bool

    @property
    def slowdown(self) -> float:
        """How many times as long as a GPU it computes."""
        return _CPU_SLOWDOWN if self.machine.on_cpu else 1

    def forward_minutes(self, layout: Layout, tokens: float) -> float:
        """Estimate the time to read a model once and to run tokens through it."""
        # Attention and shared experts are counted as much again as the routed experts.
        flops = 4 * layout.parameters * layout.routing.top_k / layout.experts * tokens
        return reading_minutes(layout.size_bytes) + self.slowdown * flops / _FLOPS / 60

    def whole_model_needs(self, layout: Layout, experts: int, gpus: int) -> Needs:
        """Return the needs of generating with a model that is spread over that many devices."""
        together = replace(self.machine, device_bytes=gpus * self.machine.device_bytes)
        return generation_needs(layout, together, experts=experts)

    def gpus_to_hold(self, least_bytes: float) -> int:
        """Return the devices for a model of that size."""
        needed = math.ceil(CACHE_ROOM * least_bytes / self.machine.device_bytes)
        return min(1 << (needed - 1).bit_length(), self.gpus or NODE_GPUS)  # powers of two divide most heads

    def holds(self, least_bytes: float, gpus: int) -> bool:
        return least_bytes <= gpus * self.machine.device_bytes * (_MOST_FULL if gpus > 1 else 1)


@dataclass(frozen=True)
class Resources:
    """What one job needs. On a workstation, more than one core means all that its share of the devices allows."""

    host_bytes: float = 0
    device_bytes: float = 0  # of all its devices together
    scratch_bytes: float = 0  # of disk, while it runs
    minutes: float = 0
    gpus: int = 0
    cores: int = 1


def reading_minutes(size_bytes: float) -> float:
    return size_bytes / _BYTES_PER_MINUTE


def on_device(hardware: Hardware, needs: Needs, minutes: float, gpus: int = 1) -> Resources:
    """Return the resources of a job that computes with tensors."""
    scratch_bytes = needs.disk_bytes - needs.output_bytes
    if hardware.machine.on_cpu:
        host_bytes = needs.device_bytes + needs.host_bytes
        return Resources(host_bytes, 0, scratch_bytes, minutes, cores=2 * _CORES_PER_GPU)
    return Resources(needs.host_bytes, needs.device_bytes, scratch_bytes, minutes, gpus, _CORES_PER_GPU * gpus)


def gigabytes(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.0f}" if size_bytes >= 100e9 else f"{size_bytes / 1e9:.3g}"
