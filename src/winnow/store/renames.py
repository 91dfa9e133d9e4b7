"""Remember the keys that stand in for others in a results folder, and what is known of each sample."""

from pathlib import Path

from winnow.store.files import fingerprint
from winnow.store.pins import Pins

ALWAYS = "replaced"


class Renames(Pins):
    """A key is replaced for a reason, and only the runs that share that reason follow it."""

    def __init__(self, results: Path) -> None:
        super().__init__(results, "runs/samples.json")  # not pins.json, which users delete to move to newer commits

    def current(self, key: str, reason: str = ALWAYS) -> str:
        """Return the key that has taken this one's place, or else the same."""
        while later := self.get(f"{ALWAYS} {key}") or self.get(f"{reason} {key}"):
            key = later
        return key

    def rename(self, key: str, to: str, reason: str = ALWAYS) -> None:
        self.set(f"{reason} {key}", to)


def successor(key: str, cause: object) -> str:
    """Return a new key with the same label."""
    return f"{key.rpartition('-')[0]}-{fingerprint(key, cause)}"
