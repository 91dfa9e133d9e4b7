"""Remember which samples got a new key, because a later release drew other tokens with the same settings."""

from pathlib import Path

from winnow.store.files import fingerprint
from winnow.store.pins import Pins

# Raise it when some sources may give other tokens or labels. Stored token files are then drawn again and compared,
# where raising a stage's version would cost every user their observation.
SAMPLING_REVISION = 2


class SampleKeys:
    def __init__(self, results: Path) -> None:
        self._pins = Pins(results, "runs/samples.json")  # not pins.json, which users delete to move to newer commits

    def current(self, key: str) -> str:
        """Return the key that has taken this one's place, or else the same."""
        while later := self._pins.get(f"replaced {key}"):
            key = later
        return key

    def replace(self, key: str) -> None:
        self._pins.set(f"replaced {key}", f"{key.rpartition('-')[0]}-{fingerprint(key, SAMPLING_REVISION)}")
        self.confirm(self.current(key))

    def confirm(self, key: str) -> None:
        """Record that whatever is stored under a key comes from this revision's tokens, should its file be lost."""
        if not self.is_confirmed(key):
            self._pins.set(f"revision {key}", SAMPLING_REVISION)

    def is_confirmed(self, key: str) -> bool:
        return self._pins.get(f"revision {key}") == SAMPLING_REVISION
