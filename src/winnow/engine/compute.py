"""Choose the device that a model runs on, its dtype and its memory limits."""

import logging
import os
import timeit
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from winnow.engine.budget import Machine
from winnow.engine.devices import free_host_memory, prepare_process
from winnow.errors import WinnowError, first_line

log = logging.getLogger(__name__)

_FLOAT32_SHARE = 0.6  # of a CPU's memory; `dtype=auto` widens the weights only if they then take no more
_DEVICE_FOLDER = Path("/dev")
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Compute:
    """Holds the device, the dtype and the memory that one job may use."""

    device: torch.device
    dtype: torch.dtype
    batch_tokens: int  # 0 until one is chosen
    memory_bytes: int  # of each device
    peers: tuple[int, ...] = ()  # the indices of other devices that a whole model may spread over
    host_bytes: int = 0  # for what the device has no room for; on a CPU it is in addition to `memory_bytes`
    rounds_inputs: bool = False  # of quantised matrices, where the checkpoint asks its runtime to

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def machine(self) -> Machine:
        """Return this in the form that the memory estimates take."""
        on_cpu = self.device.type == "cpu"
        return Machine(self.memory_bytes, self.host_bytes, self.dtype.itemsize, on_cpu, self.batch_tokens)


def choose_compute(
    stored_dtype: str,
    parameters: int,
    dtype: str = "auto",
    device: str | None = None,
    batch_tokens: int | None = None,
    max_memory_gb: float | None = None,
    max_host_memory_gb: float | None = None,
    host_jobs: int = 1,
) -> Compute:
    """Return the device, type and memory to use. Whatever is not given is found from the machine.

    The process is prepared for that device. `host_jobs` jobs, each on another device, share the host's memory equally.
    """
    prepare_process(chosen := _usable_device(device))
    on_cpu = chosen.type == "cpu"
    memory, host = _memory(chosen, max_memory_gb, max_host_memory_gb)
    is_pinned = on_cpu or ":" in (device or "")
    peers = () if is_pinned else tuple(i for i in range(torch.accelerator.device_count()) if i != chosen.index)
    if dtype == "auto":
        fits = parameters * 4 <= _FLOAT32_SHARE * memory
        dtype = "float32" if on_cpu and fits and _float32_is_faster(stored_dtype) else stored_dtype
    host //= host_jobs
    log.info(
        "Computing on %s in %s, with %.3g GB, and %.3g GB more on the host", chosen, dtype, memory / 1e9, host / 1e9
    )
    return Compute(chosen, getattr(torch, dtype), batch_tokens or 0, memory, peers, host)


def _memory(device: torch.device, max_memory_gb: float | None, max_host_memory_gb: float | None) -> tuple[int, int]:
    """Return the bytes of the device and of the host. Where they are one memory, it is split only if both are given."""
    given = int(max_memory_gb * 1e9) if max_memory_gb else None
    host = free_host_memory() if max_host_memory_gb is None else int(max_host_memory_gb * 1e9)
    if device.type not in ("cpu", "mps"):  # Apple's GPUs share the host's memory
        return given or torch.accelerator.get_memory_info(device)[0], host
    if given is None:
        return host or free_host_memory(), 0
    return given, 0 if max_host_memory_gb is None else host


def _usable_device(name: str | None) -> torch.device:
    name = name or _default_device()
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        remedy = "Check the driver, or set `device` to another, such as cpu"
        raise WinnowError(f"device={name} can't be used: {first_line(error)}. {remedy}.") from error


def _default_device() -> str:
    """Return the accelerator, or the CPU if there is none. Apple's is not chosen, since planning can't run on it."""
    with warnings.catch_warnings(record=True) as caught:  # torch reports a driver's fault only as a warning
        warnings.simplefilter("always")
        found = torch.accelerator.current_accelerator(check_available=True)
    for warning in caught:
        log.info("While looking for an accelerator: %s", warning.message)
    if found:
        return "cpu" if found.type == "mps" else found.type
    built_for = torch.accelerator.current_accelerator()
    is_hidden = any(os.environ.get(name, "0").strip() in ("", "-1", "NoDevFiles") for name in _VISIBILITY)
    gpu = next(_DEVICE_FOLDER.glob("kfd" if torch.version.hip else "nvidia[0-9]*"), None)
    if gpu and not is_hidden:
        if built_for:
            cause = str(caught[0].message).partition("\n")[0] if caught else "it finds no device"
            raise WinnowError(
                f"device=auto: this host has a GPU ({gpu}), but torch can't use it ({cause}). "
                "Check that the driver suits this torch, or set device=cpu."
            )
        log.warning("This host has a GPU (%s), but torch %s is built for CPUs only", gpu, torch.__version__)
    return "cpu"


def _float32_is_faster(dtype: str) -> bool:
    """Time both types, since a CPU's flags don't tell. Where they differ at all, they differ several times over."""

    def seconds(name: str) -> float:
        matrix = torch.ones(384, 384, dtype=getattr(torch, name))
        return min(timeit.repeat(lambda: matrix @ matrix.T, number=1, repeat=10))

    return dtype != "float32" and seconds("float32") < seconds(dtype)
