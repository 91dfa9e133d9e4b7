"""Where a model runs, in what type, and in batches of what size."""

import logging
import timeit
from dataclasses import dataclass

import torch

from winnow.errors import WinnowError, first_line
from winnow.runtime.host_memory import free_host_memory

log = logging.getLogger(__name__)

_WEIGHTS_SHARE = 0.6  # of the memory; the rest is for activations


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype
    batch_tokens: int  # 0 until `batching` has chosen
    memory_bytes: int  # of each device
    peers: tuple[int, ...] = ()  # the indices of other devices that a whole model may spread over

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def holds(self, parameters: int) -> bool:
        return parameters * self.dtype.itemsize <= _WEIGHTS_SHARE * self.memory_bytes


def choose_compute(
    stored_dtype: str,
    parameters: int,
    dtype: str = "auto",
    device: str | None = None,
    batch_tokens: int | None = None,
    max_memory_gb: float | None = None,
) -> Compute:
    chosen = _usable_device(device)
    on_cpu = chosen.type == "cpu"
    memory = int(max_memory_gb * 1e9) if max_memory_gb else _free_memory(chosen)
    is_pinned = on_cpu or ":" in (device or "")
    peers = () if is_pinned else tuple(i for i in range(torch.accelerator.device_count()) if i != chosen.index)
    if dtype == "auto":
        fits = parameters * 4 <= _WEIGHTS_SHARE * memory
        dtype = "float32" if on_cpu and fits and _float32_is_faster(stored_dtype) else stored_dtype
    compute = Compute(chosen, getattr(torch, dtype), batch_tokens or 0, memory, peers)
    log.info("Computing on %s in %s, with %.3g GB", chosen, dtype, memory / 1e9)
    return compute


def _usable_device(name: str | None) -> torch.device:
    """Apple's GPUs only when they are named, since planning can't run on them."""
    if name is None:
        found = torch.accelerator.current_accelerator(check_available=True)
        name = found.type if found and found.type != "mps" else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise WinnowError(f"device={name} can't be used: {first_line(error)}. Set device=auto.") from error


def _free_memory(device: torch.device) -> int:
    if device.type in ("cpu", "mps"):  # Apple's GPUs share the host's memory
        return free_host_memory()
    return torch.accelerator.get_memory_info(device)[0]


def _float32_is_faster(dtype: str) -> bool:
    """Timed, since a CPU's flags don't tell. Where the types differ at all, they differ several times over."""

    def seconds(name: str) -> float:
        matrix = torch.ones(384, 384, dtype=getattr(torch, name))
        return min(timeit.repeat(lambda: matrix @ matrix.T, number=1, repeat=10))

    return seconds("float32") < seconds(dtype)
