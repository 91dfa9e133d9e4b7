"""Find this host's accelerators, without importing torch into the submitting process."""

import os
from pathlib import Path

from winnow.engine.processes import ask_python
from winnow.run.resolve.run import Devices

# By torch's name for a kind of device, the variable that hides the others. AMD's count as cuda.
_VISIBILITY = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK", "hpu": "HABANA_VISIBLE_MODULES"}
_AMD_VISIBILITY = "HIP_VISIBLE_DEVICES"  # where it is set, torch ignores CUDA_VISIBLE_DEVICES
_NVIDIA_FILES = "nvidia[0-9]*"
_DEVICE_FILES = (_NVIDIA_FILES, "kfd", "dxg", "dri/render*", "accel/*")
_PROBE = """
import json, torch
found = torch.accelerator.current_accelerator(check_available=True)
kind, count = (found.type, torch.accelerator.device_count()) if found else ("cpu", 0)
properties = map(torch.get_device_module(kind).get_device_properties, range(count)) if kind in ("cuda", "xpu") else []
print("\\n" + json.dumps([kind, count, min((device.total_memory for device in properties), default=0)]))
"""


def shares_devices(device: str | None) -> bool:
    """Return whether the `device` setting leaves it to Winnow which accelerator a job gets."""
    return device is None or device in _VISIBILITY


def visible_devices() -> Devices | None:
    """Return the devices that the environment names, or None if it has no such variable."""
    variable = next((name for name in (_AMD_VISIBILITY, *_VISIBILITY.values()) if name in os.environ), None)
    if variable is None:
        return None
    ids = os.environ[variable].replace(" ", "").split(",")
    return Devices(variable=variable, ids=[device for device in ids if device not in ("", "-1")])


def host_devices(device: str | None, device_folder: Path = Path("/dev")) -> tuple[Devices, list[str]]:
    """Return the devices that jobs may use, and notices about them."""
    if not shares_devices(device):
        return Devices(), []
    named = visible_devices()
    if (named and not named.ids) or not any(any(device_folder.glob(pattern)) for pattern in _DEVICE_FILES):
        return named or Devices(), []
    failure = "device=auto: torch failed to list this host's accelerators"
    kind, count, memory_bytes = ask_python(["-c", _PROBE], failure, "Check the driver, or set device=cpu")
    if kind in _VISIBILITY:
        found = named or Devices(variable=_VISIBILITY[kind], ids=list(map(str, range(count))))
        return found.model_copy(update={"memory_bytes": memory_bytes}), []
    notice = (
        "This host has an NVIDIA GPU that torch can't use. Jobs here will fail if the driver is at fault, and run "
        "on the CPU if torch is built for CPUs. Check both, or set device=cpu."
    )
    return Devices(), [notice] if any(device_folder.glob(_NVIDIA_FILES)) else []
