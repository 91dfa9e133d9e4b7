"""Measure an accelerator's free memory."""

import torch


def free_device_bytes(device: torch.device, limit_bytes: int | None = None) -> int | None:
    """Return what this process can still allocate within `limit_bytes`, or None where the memory is the host's."""
    if device.type in ("cpu", "mps"):
        return None
    allocated = torch.accelerator.memory_allocated(device)
    cached = torch.accelerator.memory_reserved(device) - allocated
    free = torch.accelerator.get_memory_info(device)[0] + cached
    return free if limit_bytes is None else max(0, min(free, limit_bytes - allocated))
