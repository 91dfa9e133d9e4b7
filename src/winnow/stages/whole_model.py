"""Size the jobs that hold a whole model in memory."""

import math

from winnow.engine.memory import Machine, Needs, generation_needs
from winnow.model.architecture.layout import Layout
from winnow.model.architecture.split import NODE_GPUS
from winnow.stages.pipeline.resources import Hardware

CACHE_ROOM = 1.2  # a job gets this many times the least that it needs, so that the cache holds many answers
_MOST_FULL = 0.9  # of each device's memory, where a model spreads over several


def whole_model_needs(layout: Layout, experts: int, hardware: Hardware, gpus: int) -> Needs:
    machine = hardware.machine
    together = Machine(gpus * machine.device_bytes, machine.host_bytes, machine.itemsize, machine.on_cpu)
    return generation_needs(layout, together, experts=experts)


def gpus_to_hold(least_bytes: float, hardware: Hardware) -> int:
    """Return the devices for a model of that size."""
    needed = math.ceil(CACHE_ROOM * least_bytes / hardware.machine.device_bytes)
    return min(1 << (needed - 1).bit_length(), hardware.gpus or NODE_GPUS)  # powers of two divide most heads


def fits(least_bytes: float, hardware: Hardware, gpus: int) -> bool:
    return least_bytes <= gpus * hardware.machine.device_bytes * (_MOST_FULL if gpus > 1 else 1)
