"""Remember which benchmarks' tasks each calibration sample is known to be without."""

from collections.abc import Iterable
from pathlib import Path

from winnow.store.files import fingerprint
from winnow.store.pins import Pins


class KeptOut:
    """A sample's key does not name what is scored, so that scoring more redoes only the samples that held its tasks.

    Those get another key here. It is for runs that keep tasks out, or for those that don't, so each keeps its own.
    """

    def __init__(self, results: Path, keeps_tasks_out: bool) -> None:
        self._pins = Pins(results, "runs/samples.json")
        self._mode = "without tasks" if keeps_tasks_out else "with tasks"

    def successor(self, key: str) -> str | None:
        return self._pins.get(f"{self._mode} {key}")

    def replace(self, key: str) -> None:
        self._pins.set(f"{self._mode} {key}", f"{key.rpartition('-')[0]}-{fingerprint(key, self._mode)}")

    def task_sets(self, key: str) -> set[str]:
        return set(self._pins.get(f"kept out {key}") or ())

    def record(self, key: str, task_sets: Iterable[str]) -> None:
        if (names := set(task_sets)) != self.task_sets(key):
            self._pins.set(f"kept out {key}", sorted(names))
