"""What differs from one kind of device to the next. All else goes through `torch.accelerator`."""

import importlib
from functools import cache

import torch

CPU = torch.device("cpu")


@cache
def float64_device(device: torch.device) -> torch.device:
    """The device itself, or the host for one that has no float64, such as Apple's."""
    try:
        torch.ones(1, dtype=torch.float64, device=device).sum().item()
    except (RuntimeError, TypeError):
        return CPU
    return device


def mark_step(device: torch.device) -> None:
    """Gaudi's lazy mode runs what has been queued only when it is told to."""
    if device.type == "hpu":
        importlib.import_module("habana_frameworks.torch.core").mark_step()


def is_out_of_memory(error: BaseException) -> bool:
    """The allocators of the host and of some devices raise a plain RuntimeError."""
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(own in str(error) for own in phrases)
