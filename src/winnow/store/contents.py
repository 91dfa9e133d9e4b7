"""Record which bytes of a checkpoint, or of answers, each measurement was taken on."""

from pathlib import Path

from winnow.store import checksums
from winnow.store.files import fingerprint, read_record, write_record

HELD = "held"  # the folder of the measurements that wait for their subject to be made again
INHERITED = "seals/inherited.json"  # the contents that were there before any measurement recorded its subject

_WEIGHTS = (".safetensors", ".gguf")


def subject_path(results: Path, measurement: Path) -> Path:
    """Return the file that says which content a measurement was taken on."""
    return results / "seals" / "measured" / f"{measurement.relative_to(results)}.json"


class Contents:
    """Gives the digests of a results folder's checkpoints and answers, and compares them with recorded ones."""

    def __init__(self, results: Path) -> None:
        self._results = results

    def of(self, location: Path) -> str:
        """Return the digest of a file, or of a checkpoint's weights and config. Keys cover its tokenizer."""
        files = checksums.file_digests(self._results, location).items()
        deciding = (digest for name, digest in files if name in (".", "config.json") or name.endswith(_WEIGHTS))
        return fingerprint(sorted(deciding))

    def record(self, measurement: Path, location: Path) -> None:
        write_record(subject_path(self._results, measurement), {"content": self.of(location)})

    def recorded_by(self, measurement: Path) -> str | None:
        path = subject_path(self._results, measurement)
        return read_record(path)["content"] if path.exists() else None

    def are_measured(self, location: Path, recorded: str | None) -> bool:
        """Return whether these are the bytes that a measurement recorded, or that it found if it recorded none."""
        if recorded:
            return self.of(location) == recorded
        inherited = self._results / INHERITED  # a dry run has not written it
        return not inherited.exists() or self.of(location) in read_record(inherited)["contents"]
