"""Send tensors from the host to a device: read in parallel into pinned memory, and copied in a few large transfers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from winnow.model.tensors.names import TRANSFER_BYTES

Result = TypeVar("Result")

_CHUNK_BYTES = 2**22  # that one thread reads at a time
# The host waits for a larger transfer. Pinned memory would otherwise pile up wherever the bus is slower than reading.
_MOST_QUEUED_BYTES = 2**25


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a host tensor on the device. On a CPU that is the tensor itself."""
    return tensor if device.type == "cpu" else stack_on(device, [tensor])[0]


def stack_on(device: torch.device, tensors: Sequence[Tensor]) -> Tensor:
    """Return host tensors of one shape and type, stacked on the device. On a CPU a single one is not copied."""
    if device.type == "cpu":
        return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))
    stacked = torch.empty(len(tensors), *tensors[0].shape, dtype=tensors[0].dtype, device=device)
    pins, start = uses_pinned_memory(device), 0
    for chunks in _transfers(chunk for tensor in tensors for chunk in _bytes(tensor).split(_CHUNK_BYTES)):
        sizes = list(map(len, chunks))
        # torch keeps pinned memory when it is freed, and hands it out again once its copy has ended.
        pinned = torch.empty(size := sum(sizes), dtype=torch.uint8, pin_memory=pins)
        in_parallel(Tensor.copy_, pinned.split(sizes), chunks)
        _bytes(stacked)[start : start + size].copy_(pinned, non_blocking=pins and size <= _MOST_QUEUED_BYTES)
        start += size
        del pinned  # so that the next transfer gets the same memory
    return stacked


def uses_pinned_memory(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps")  # Apple's GPUs share the host's memory


def in_parallel(function: Callable[..., Result], *arguments: Sequence[Any]) -> list[Result]:
    """Return `list(map(function, *arguments))`, computed on as many cores as torch may use."""
    threads = torch.get_num_threads()
    return list((map if min(threads, len(arguments[0])) == 1 else _pool(threads).map)(function, *arguments))


def use_one_core() -> None:
    """Keep this thread from starting a second team of OpenMP threads, which would halve the speed of the first."""
    torch.get_num_threads()  # torch sets a thread's limit on its first use, and would undo ours
    threadpool_limits(1, user_api="openmp")


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "winnow-read", use_one_core)


def _transfers(chunks: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    group, size = list[Tensor](), 0
    for chunk in chunks:
        if group and size + len(chunk) > TRANSFER_BYTES:
            yield group
            group, size = [], 0
        group.append(chunk)
        size += len(chunk)
    yield group


def _bytes(tensor: Tensor) -> Tensor:
    # An axis of length 1 may have any stride, which a view in another type refuses.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
