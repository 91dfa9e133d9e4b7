"""The results folder's lock. Unlike Snakemake's own, it ends with its process, however that ends."""

from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from winnow.errors import WinnowError

_held: dict[Path, BaseFileLock] = {}


class InUse(WinnowError):
    pass


def claim_results(results: Path) -> None:
    """Until this process ends."""
    if (path := results.resolve() / ".lock") not in _held:
        try:
            _held[path] = FileLock(path, timeout=0, thread_local=False).acquire().lock
        except Timeout:
            raise InUse(f"results={results} is in use by another run. Wait for it, or choose another folder.") from None
