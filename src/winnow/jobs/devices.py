"""Which of a host's accelerators a job gets. It must be settled before torch is imported."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from winnow.config import Settings
from winnow.errors import WinnowError
from winnow.resolve.run import Devices

# By torch's name for a kind of device, the variable that hides the others. AMD's count as cuda.
_VISIBILITY = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK", "hpu": "HABANA_VISIBLE_MODULES"}
_DEVICE_FILES = ("nvidia[0-9]*", "kfd", "dxg", "dri/render*", "accel/*")
_PROBE = "import torch; a = torch.accelerator; print(a.current_accelerator(True), a.device_count())"


def shares_devices(settings: Settings) -> bool:
    """False where `device` leaves no choice."""
    return settings.device is None or settings.device in _VISIBILITY


def host_devices(settings: Settings) -> Devices:
    if not shares_devices(settings):
        return Devices()
    if (named := _named_devices()) or not any(any(Path("/dev").glob(pattern)) for pattern in _DEVICE_FILES):
        return named or Devices()
    kind, _, count = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True).stdout.partition(
        " "
    )
    return (
        Devices(variable=_VISIBILITY[kind], ids=list(map(str, range(int(count))))) if kind in _VISIBILITY else Devices()
    )


@contextmanager
def claiming(settings: Settings, found: Devices, count: int) -> Iterator[None]:
    """Wait until `count` devices are free of other jobs, and hide the rest. `found` are the submitting host's."""
    devices = (_named_devices() or found) if shares_devices(settings) else Devices()
    if count > len(devices.ids) > 0:
        raise WinnowError(f"gpus_per_job={count}: this host has {len(devices.ids)}. Lower it.")
    # Each of SLURM's jobs has its own devices, which it may all number from 0.
    folder = Path(tempfile.gettempdir()) / f"winnow-devices-{os.getuid()}-{os.environ.get('SLURM_JOB_ID', 'host')}"
    with ExitStack() as locks:
        if devices.ids:
            while len(taken := _take(folder, devices.ids, count, locks)) < count:
                time.sleep(1)
            os.environ[devices.variable] = ",".join(taken)
        yield


def _named_devices() -> Devices | None:
    variable = next((name for name in _VISIBILITY.values() if name in os.environ), None)
    ids = os.environ.get(variable or "", "").replace(" ", "").split(",")
    return Devices(variable=variable, ids=[own for own in ids if own not in ("", "-1")]) if variable else None


def _take(folder: Path, ids: list[str], count: int, locks: ExitStack) -> list[str]:
    """All that are needed or none, so that two jobs never each hold half."""
    taken: list[str] = []
    with FileLock(folder / "choosing"):
        for own in ids:
            with suppress(Timeout):
                if len(taken) < count:
                    locks.enter_context(FileLock(folder / own.replace("/", "-"), timeout=0))
                    taken.append(own)
        if len(taken) < count:
            locks.close()
    return taken
