"""Handle what differs from one kind of device to the next, such as its free memory.

All else goes through `torch.accelerator`.
"""

import ctypes
import importlib
import logging
import os
import platform
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil
import torch

from winnow.errors import first_line

log = logging.getLogger(__name__)

CPU = torch.device("cpu")

_GROUPED_KERNEL_MAJORS = (9, 10)  # compute capabilities: H100 and H200, and B200


_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h

# By the controllers that /proc/self/cgroup names: the folder and file of cgroup v2, and those of v1.
_LIMITS = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def prepare_process(device: torch.device) -> None:
    """Make the device the current one, and turn off the kernels that can't be trusted."""
    make_current(device)
    # On a B200 it corrupts the answers of models with under 8 key heads, without a sign (pytorch/pytorch#193893).
    torch.backends.cuda.enable_cudnn_sdp(False)
    # transformers would fetch kernels from the Hub. Offline that fails, and online it runs code that nothing pins.
    os.environ["USE_HUB_KERNELS"] = "NO"


def make_current(device: torch.device) -> None:
    """Make the device this thread's own. Triton's kernels and pinned memory go there, wherever the tensors are."""
    if device.type not in ("cpu", "mps") and device.index is not None:
        torch.accelerator.set_device_index(device.index)


@cache
def float64_device(device: torch.device) -> torch.device:
    """Return the device itself, or the host for one that has no float64, such as Apple's. Other faults are raised."""
    try:
        torch.ones(1, dtype=torch.float64, device=device).sum().item()
    except (RuntimeError, TypeError) as error:
        if not any(word in str(error).lower() for word in ("float64", "fp64", "double")):
            raise
        log.info("%s has no float64, so sums in that type are taken on the CPU (%s)", device, first_line(error))
        return CPU
    return device


def grouped_loop_reason(capability: tuple[int, int], dtype: torch.dtype, is_rocm: bool) -> str | None:
    """Return why torch's `grouped_mm` is a loop over the experts on such a GPU, or None where it is one kernel.

    The rule is that of `_grouped_mm_cuda` in torch's aten/src/ATen/native/cuda/GroupedBlas.cpp.
    """
    if is_rocm:
        return "on ROCm, unless its optional grouped kernel is turned on"
    if capability[0] not in _GROUPED_KERNEL_MAJORS:
        return f"at compute capability {capability[0]}.{capability[1]}"
    return None if dtype == torch.bfloat16 else f"in {str(dtype).removeprefix('torch.')}"


def mark_step(device: torch.device) -> None:
    """Run what has been queued on a Gaudi, whose lazy mode waits until it is told to."""
    if device.type == "hpu":
        importlib.import_module("habana_frameworks.torch.core").mark_step()


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether memory ran out. The allocators of the host and of some devices raise a plain RuntimeError."""
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(phrase in str(error) for phrase in phrases)


def is_device_fault(error: BaseException) -> bool:
    """Return whether the device failed or ran out of memory, which no slower path would mend."""
    return isinstance(error, torch.AcceleratorError) or is_out_of_memory(error)


def free_device_bytes(device: torch.device, limit_bytes: int | None = None) -> int | None:
    """Return what this process can still allocate within `limit_bytes`, or None where the memory is the host's."""
    if device.type in ("cpu", "mps"):
        return None
    allocated = torch.accelerator.memory_allocated(device)
    cached = torch.accelerator.memory_reserved(device) - allocated
    free = torch.accelerator.get_memory_info(device)[0] + cached
    return free if limit_bytes is None else max(0, min(free, limit_bytes - allocated))


def free_host_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process may still take. SLURM and containers allow less than the host has free."""
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in _cgroup_limits(root))])


def reuse_freed_memory() -> None:
    """Make glibc keep freed memory, since faulting in a large tensor can cost more than computing it."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _cgroup_limits(root: Path) -> Iterator[int]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text(encoding="utf-8").splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers in _LIMITS:
            (folder, name), path = _LIMITS[controllers], Path(group.lstrip("/"))
            files = (root / "sys/fs/cgroup" / folder / level / name for level in (path, *path.parents))
            limits = (file.read_text(encoding="utf-8").strip() for file in files if file.exists())
            yield from (int(limit) for limit in limits if limit != "max")
