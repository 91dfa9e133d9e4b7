"""A long job's progress, saved now and then so that a kill costs little."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from winnow.errors import WinnowError
from winnow.storage import read_record, write_record

log = logging.getLogger(__name__)

_MOST_TIME_SHARE = 0.15  # that goes into saving; a stream of millions of tokens is gigabytes


@dataclass
class Saves:
    folder: Path | None = None  # without one, nothing is saved
    seconds: float = 60
    _last: float = field(default_factory=time.monotonic)
    _cost: float = 0.0

    def offer(self, save: Callable[[Path], object]) -> None:
        """Call `save` with the folder, if it is time."""
        started = time.monotonic()
        wait = self.seconds and max(self.seconds, self._cost / _MOST_TIME_SHARE)
        if self.folder and started - self._last >= wait:
            save(self.folder)
            log.info("Saved progress")
            self._last = time.monotonic()
            self._cost = self._last - started

    def offer_record(self, record: Callable[[], dict[str, Any]]) -> None:
        self.offer(lambda _: self.save_record(record()))

    def save_record(self, record: dict[str, Any]) -> None:
        if self.folder:
            write_record(self.folder / "progress.json", record)

    def record(self) -> dict[str, Any]:
        """Empty if there is none to go on from."""
        with suppress(OSError, WinnowError):
            return read_record(self.folder / "progress.json") if self.folder else {}
        return {}
