"""What a stage is given for one attempt at making its output."""

from dataclasses import dataclass
from pathlib import Path

from winnow.store.saves import Saves


@dataclass(frozen=True)
class Job:
    threads: int
    gpus: int
    scratch: Path  # for what does not fit in memory; it is removed when the job ends
    progress: Path  # it outlives a failure or a kill, and is removed when the job succeeds
    log: Path
    save_seconds: float

    def saves(self) -> Saves:
        return Saves(self.progress, self.save_seconds)
