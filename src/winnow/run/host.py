"""Describe the host that a run's jobs work on, from the machine settings and the devices that were found."""

import psutil

from winnow.engine.budget import Machine
from winnow.model.architecture.split import USUAL_GPU_BYTES
from winnow.run.config.settings import MACHINE_KEYS, Settings
from winnow.run.resolve.devices import shares_devices
from winnow.run.resolve.run import Run, results_folder
from winnow.stages.base.host import Host
from winnow.stages.base.resources import Hardware
from winnow.store.renames import Renames

_NODE_BYTES = 64e9  # of a cluster node's memory, the most to plan for unless max_host_memory_gb is set


def host_of(settings: Settings, run: Run) -> Host:
    results, machine = results_folder(settings), settings.model_dump(include=MACHINE_KEYS - {"results"})
    hardware = expected_hardware(settings, run, on_cluster=False)
    return Host(results, Renames(results), hardware, shares_devices(settings.device), **machine)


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
