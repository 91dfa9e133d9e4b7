"""Keep what a results folder resolved once: Hub commits, `auto` values, and local files' digests."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from winnow.errors import WinnowError
from winnow.store.files import file_stamp, read_record, write_record

T = TypeVar("T")


class HashedFile(BaseModel, frozen=True):
    stamp: list[int]  # as `file_stamp` gave it when the file was hashed
    sha256: str


class Pins:
    def __init__(self, results: Path, name: str = "pins.json") -> None:
        self.path = results / name
        self._pins: dict[str, Any] = read_record(self.path) if self.path.exists() else {}
        self.hashed_files: dict[Path, HashedFile] = {}  # those that jobs watch for changes

    def once(self, key: str, resolve: Callable[[], T]) -> T:
        if key not in self._pins:
            self.set(key, resolve())
        return self._pins[key]

    def get(self, key: str) -> Any:
        return self._pins.get(key)

    def set(self, key: str, value: object) -> None:
        self._pins[key] = value
        write_record(self.path, self._pins)

    def digests(self, paths: Iterable[Path], *, watch: bool = True) -> dict[Path, str]:
        """Return the files' SHA-256. Each is computed again only when the file's size or times have changed."""
        before, files = dict(self._pins), list(paths)
        pool = ThreadPoolExecutor()  # hashing releases the interpreter's lock
        try:
            hashed = dict(zip(files, pool.map(self._hashed, files), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
            if self._pins != before:
                write_record(self.path, self._pins)
        if watch:
            self.hashed_files = hashed | self.hashed_files
        return {path: file.sha256 for path, file in hashed.items()}

    def _hashed(self, path: Path) -> HashedFile:
        key = f"file {path.resolve()}"
        try:
            stamp = file_stamp(path)  # first, so that a change while it is read shows later
            if (self.get(key) or {}).get("stamp") != stamp:
                self._pins[key] = {"stamp": stamp, "sha256": file_sha256(path)}
        except OSError as error:
            raise WinnowError(f"{path} can't be read ({error.strerror}). Check it and its permissions.") from error
        return HashedFile(**self._pins[key])


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
