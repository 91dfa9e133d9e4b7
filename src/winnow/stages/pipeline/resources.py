"""The hardware that a run is planned for, and what one job needs of it.

Memory figures come from `runtime.memory`, by which the jobs also choose where to keep their tensors.
"""

from dataclasses import dataclass

import psutil

from winnow.engine.memory import Machine, Needs
from winnow.model.architecture.layout import Layout
from winnow.model.architecture.split import USUAL_GPU_BYTES
from winnow.run.config.settings import Settings
from winnow.run.resolve.run import Run

_NODE_BYTES = 64e9  # of a cluster node's memory, the most to plan for unless max_host_memory_gb is set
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


@dataclass(frozen=True)
class Resources:
    """What one job needs. On a workstation, more than one core means all that its share of the devices allows."""

    host_bytes: float = 0
    device_bytes: float = 0  # of all its devices together
    scratch_bytes: float = 0  # of disk, while it runs
    minutes: float = 0
    gpus: int = 0
    cores: int = 1


def expected_hardware(settings: Settings, run: Run, on_cluster: bool) -> Hardware:
    """Return this host's hardware, or what is assumed of a cluster's nodes."""
    devices = run.devices
    on_cpu = settings.device == "cpu" or not (on_cluster or settings.device or devices.ids)
    host_bytes = _NODE_BYTES if on_cluster else psutil.virtual_memory().total
    host_bytes = 1e9 * settings.max_host_memory_gb if settings.max_host_memory_gb else host_bytes
    found_bytes = host_bytes if on_cpu else 0 if on_cluster else devices.memory_bytes
    device_bytes = 1e9 * settings.max_memory_gb if settings.max_memory_gb else found_bytes
    if on_cpu and not (settings.max_memory_gb and settings.max_host_memory_gb):
        host_bytes = 0  # as in the jobs, a CPU's one memory is split only if both shares are given
    dtype = run.model.layout.dtype if settings.dtype == "auto" else settings.dtype
    machine = Machine(
        device_bytes=int(device_bytes or USUAL_GPU_BYTES),
        host_bytes=int(host_bytes),
        itemsize=4 if dtype == "float32" else 2,
        on_cpu=on_cpu,
        batch_tokens=settings.batch_tokens or 0,
    )
    return Hardware(machine, 0 if on_cluster else len(devices.ids), bool(device_bytes), on_cluster)


def reading_minutes(size_bytes: float) -> float:
    return size_bytes / _BYTES_PER_MINUTE


def forward_minutes(layout: Layout, tokens: float) -> float:
    """Estimate the time to read a model once and to run tokens through it, on one GPU."""
    # Attention and shared experts are counted as much again as the routed experts.
    flops = 4 * layout.parameters * layout.routing.top_k / layout.experts * tokens
    return reading_minutes(layout.size_bytes) + flops / _FLOPS / 60


def on_device(hardware: Hardware, needs: Needs, minutes: float, gpus: int = 1) -> Resources:
    """Return the resources of a job that computes with tensors. `minutes` is its time on a GPU."""
    scratch_bytes = needs.disk_bytes - needs.output_bytes
    if hardware.machine.on_cpu:
        host_bytes = needs.device_bytes + needs.host_bytes
        return Resources(host_bytes, 0, scratch_bytes, _CPU_SLOWDOWN * minutes, cores=2 * _CORES_PER_GPU)
    return Resources(needs.host_bytes, needs.device_bytes, scratch_bytes, minutes, gpus, _CORES_PER_GPU * gpus)
