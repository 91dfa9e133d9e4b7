"""Save a long job's progress now and then, so that a kill costs little."""

import logging
import math
import os
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from winnow.errors import WinnowError, first_line
from winnow.store.files import explaining_writes, read_record, write_record

log = logging.getLogger(__name__)

_MOST_TIME_SHARE = 0.05  # that goes into saving; a stream of millions of tokens is gigabytes
_TELLING_BYTES = 2**26  # a smaller save shows the file system's latency, and not its speed
_RECORD = "progress.json"


def saving_speed(folder: Path) -> float:
    """Estimate the bytes per second of a save. It is half a trial write's, since a save also gathers its tensors."""
    block, started = os.urandom(2**20), time.monotonic()
    with explaining_writes(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            for _ in range(_TELLING_BYTES // len(block)):
                zlib.crc32(block)
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
    return _TELLING_BYTES / (time.monotonic() - started) / 2


@dataclass
class Saves:
    """Decides when a job saves: at most every `seconds`, and for at most 5% of its time so far.

    With `seconds=0` every offer is taken, whatever it costs. Without a folder nothing is saved.
    """

    folder: Path | None = None
    seconds: float = 60
    clock: Callable[[], float] = time.monotonic
    measure_speed: Callable[[Path], float] = saving_speed

    def __post_init__(self) -> None:
        self._started = self._last_ended = self.clock()
        self._spent = self._latency = 0.0
        self._bytes_per_second = math.inf  # until a large save is offered

    def offer(self, save: Callable[[Path], object], size_bytes: int = 0) -> None:
        """Call `save` with the folder, if it is time. The size foretells the cost, even of the first save."""
        if self.folder is None or not self.is_due(size_bytes):
            return
        started = self.clock()
        save(self.folder)
        self._last_ended = self.clock()
        cost = self._last_ended - started
        self._spent += cost
        if size_bytes >= _TELLING_BYTES and cost > 0:
            self._bytes_per_second = size_bytes / cost
        else:
            self._latency = cost
        log.info("Saved progress in %.1f s", cost)

    def offer_record(self, record: Callable[[], dict[str, Any]]) -> None:
        """Save the record that the function returns, if it is time."""
        self.offer(lambda _: self.save_record(record()))

    def save_record(self, record: dict[str, Any]) -> None:
        """Save the record now."""
        if self.folder:
            write_record(self.folder / _RECORD, record)

    def record(self) -> dict[str, Any]:
        """Return the saved record, which is empty if there is none to go on from."""
        if self.folder is None or not (self.folder / _RECORD).exists():
            return {}
        try:
            return read_record(self.folder / _RECORD)
        except (OSError, WinnowError) as error:
            log_unusable(error)
            return {}

    def clear(self) -> None:
        """Delete every file in the folder, so that the job starts anew. Folders within it stay."""
        for path in self.folder.glob("*") if self.folder else ():
            if not path.is_dir():
                path.unlink()

    def is_due(self, size_bytes: int = 0) -> bool:
        """Return whether a save of that size would be taken now."""
        if self.folder is None or not self.seconds:
            return self.folder is not None
        if (now := self.clock()) - self._last_ended < self.seconds:
            return False
        if size_bytes >= _TELLING_BYTES and self._bytes_per_second == math.inf:
            self._bytes_per_second = self.measure_speed(self.folder)
        cost = max(self._latency, size_bytes / self._bytes_per_second)
        return self._spent + cost <= _MOST_TIME_SHARE * (now - self._started + cost)


def log_unusable(reason: Exception | str) -> None:
    """Say why saved progress is not used."""
    text = reason if isinstance(reason, str) else first_line(reason).removesuffix(". Delete it and run again.")
    log.warning("The saved progress can't be used, so that work is done again: %s", text)
