"""Give a job some of the host's accelerators. That must be settled before torch is imported."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from winnow.errors import WinnowError
from winnow.run.resolve.devices import shares_devices, visible_devices
from winnow.run.resolve.run import Devices


@contextmanager
def claiming(device: str | None, found: Devices, count: int) -> Iterator[None]:
    """Wait until `count` devices are free of other jobs, and hide the rest. `found` are the submitting host's."""
    devices = (visible_devices() or found) if shares_devices(device) else Devices()
    if count > len(devices.ids) > 0:
        raise WinnowError(f"gpus_per_job={count}: this host has {len(devices.ids)}. Lower it.")
    # SLURM gives each job separate devices, which it may all number from 0.
    folder = Path(tempfile.gettempdir()) / f"winnow-devices-{os.getuid()}-{os.environ.get('SLURM_JOB_ID', 'host')}"
    with ExitStack() as locks:
        if devices.ids:
            while len(taken := _take(folder, devices.ids, count, locks)) < count:
                time.sleep(1)
            os.environ[devices.variable] = ",".join(taken)
        yield


def _take(folder: Path, ids: list[str], count: int, locks: ExitStack) -> list[str]:
    """Lock all the devices that are needed or none, so that two jobs never each hold half."""
    taken: list[str] = []
    with FileLock(folder / "choosing"):
        for device in ids:
            with suppress(Timeout):
                if len(taken) < count:
                    locks.enter_context(FileLock(folder / device.replace("/", "-"), timeout=0))
                    taken.append(device)
        if len(taken) < count:
            locks.close()
    return taken
