"""Find how much host memory this process may take, and tune its allocator."""

import ctypes
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h

# By the controllers that /proc/self/cgroup names: the folder and file of cgroup v2, and those of v1.
_LIMITS = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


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
