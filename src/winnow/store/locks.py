"""The results folder's lock. Unlike Snakemake's, it ends with its process, however that ends."""

from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from winnow.errors import WinnowError
from winnow.progress import tell

_locks: dict[Path, BaseFileLock] = {}


def claim_results(results: Path) -> None:
    """Lock the results folder until this process ends."""
    if (path := results.resolve() / ".lock") not in _locks:
        try:
            _locks[path] = FileLock(path, timeout=0, thread_local=False).acquire().lock
        except Timeout:
            message = f"results={results} is in use by another run. Wait for it, or choose another folder."
            raise WinnowError(message) from None


def wait_for_orphans(results: Path) -> None:
    """Wait for jobs that outlived a killed run, since what they finish need not be done again."""
    for path in sorted(results.glob("logs/*/*.lock")):
        try:
            FileLock(path, timeout=0).acquire().lock.release()
        except Timeout:
            tell(f"Notice: waiting for a job of an earlier run. See {path.with_suffix('.log')}.")
            FileLock(path).acquire(poll_interval=0.5).lock.release()
