"""Stored files: whole or absent, and carrying their format's version."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from winnow.errors import WinnowError

FORMAT_VERSION = 1

_write_checks: list[Callable[[], None]] = []  # of the process, since a job also writes from other threads
_is_dry = ContextVar("is_dry", default=False)


class NewerFormat(WinnowError):
    pass


def fingerprint(*parts: object) -> str:
    """Return a short digest of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:12]


def file_stamp(path: Path) -> list[int]:
    """Return a file's size and times. Unlike the modification time, no copy can keep the inode's change time."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class WriteFault(WinnowError):
    def __init__(self, path: Path, reason: OSError) -> None:
        is_full = reason.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some disk space" if is_full else "Check that path and its permissions"
        super().__init__(f"{path} can't be written ({reason}). {remedy}, or write to another folder.")
        self.path, self.reason = path, reason


@contextmanager
def explaining_writes(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteFault(path, error) from error


def free_bytes(folder: Path) -> int:
    """Return the space on the disk that holds the folder, or that will."""
    return shutil.disk_usage(next(filter(Path.exists, (folder, *folder.absolute().parents)))).free


def check_free_space(path: Path, needed_bytes: int) -> None:
    if needed_bytes > (free := free_bytes(path.parent)):
        raise WinnowError(
            f"{path} needs {needed_bytes / 1e9:.3g} GB, and its disk has {free / 1e9:.3g} GB free. "
            "Free some disk space, or write to another folder."
        )


@contextmanager
def checking_writes(check: Callable[[], None]) -> Iterator[None]:
    """Call `check` before each whole file or folder of the block takes its name. If it raises, that is not kept."""
    _write_checks.append(check)
    try:
        yield
    finally:
        _write_checks.remove(check)


@contextmanager
def discarding_writes() -> Iterator[None]:
    """Keep none of the whole files that the block writes, as in a dry run."""
    token = _is_dry.set(True)
    try:
        yield
    finally:
        _is_dry.reset(token)


def _check_write() -> None:
    for check in _write_checks:
        check()


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a sibling to write, which takes the name `path` if the block succeeds."""
    if _is_dry.get():
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, path.name)
        return
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    with explaining_writes(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            _check_write()
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def whole_folder(path: Path, kept_draft: Path | None = None) -> Iterator[Path]:
    """Yield a folder to fill, which replaces `path` if the block succeeds.

    That is a new sibling, or `kept_draft`, whose whole files outlive a failure for the next attempt to go on from.
    """
    path = path.resolve()
    sibling = path.with_name(f"{path.name}.{os.getpid()}.partial")
    draft = kept_draft or sibling
    with explaining_writes(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.mkdir(parents=True, exist_ok=True)
        for unfinished in draft.glob("*.partial"):
            unfinished.unlink()
        try:
            yield draft
            _check_write()
            shutil.rmtree(path, ignore_errors=True)
            if kept_draft:
                shutil.move(draft, sibling)  # a copy, if that is on another disk
            sibling.rename(path)
        except WriteFault as fault:  # the user knows the folder, and not its draft
            raise WriteFault(path if fault.path.is_relative_to(draft) else fault.path, fault.reason) from fault.reason
        finally:
            shutil.rmtree(sibling, ignore_errors=True)


def copy_files(source: Path, names: Iterable[str], target: Path) -> None:
    """Copy the named files from one folder to another. A link becomes the file that it leads to."""
    for name in names:
        with whole_file(target / name) as partial:
            shutil.copyfile(source / name, partial)


def read_text(path: Path, most_bytes: int) -> str:
    """Return a small text file that a user wrote, with plain line ends and no byte order mark."""
    try:
        if (size := path.stat().st_size) > most_bytes:
            raise WinnowError(f"{path} has {size:,} bytes, and the limit is {most_bytes:,}. Check that it is the file.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise WinnowError(f"{path} can't be read ({error.strerror}). Check the path and its permissions.") from error
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error.object[: error.start].decode()) from error
    if "\0" in text:  # UTF-16 without a byte order mark
        raise _not_utf8(path, text)
    return text


def _not_utf8(path: Path, readable: str) -> WinnowError:
    line = readable.partition("\0")[0].count("\n") + 1
    return WinnowError(
        f"{path} is not UTF-8 text (line {line}). It may be in UTF-16 or Windows-1252 (cp1252), which Windows programs "
        "call Unicode and ANSI. Save it with the encoding UTF-8."
    )


def write_text(path: Path, text: str, errors: str = "strict") -> None:
    with whole_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors=errors)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with whole_file(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(lines)


def stamp(record: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **record}


def unstamp(record: dict[str, Any], path: Path) -> dict[str, Any]:
    if not isinstance(record, dict) or not isinstance(version := record.pop("format_version", None), int):
        raise ValueError("it has no format version")
    if version != FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, and this Winnow reads version {FORMAT_VERSION}. "
            "Upgrade Winnow, or set `results` to another folder."
        )
    return record


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_text(path, json.dumps(stamp(record), indent=1) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    return _parse_record(path.read_bytes(), path)


def write_records(path: Path, records: list[dict[str, Any]]) -> None:
    """Write the records as JSON Lines."""
    write_text(path, "".join(json.dumps(stamp(record)) + "\n" for record in records))


def read_records(path: Path) -> list[dict[str, Any]]:
    return [_parse_record(line, path) for line in path.read_bytes().splitlines()]


def read_tensor_record(path: Path) -> dict[str, Any]:
    """Return the record in a safetensors file's header. It needs no torch."""
    try:
        with safe_open(path, "numpy") as file:
            return _parse_record((file.metadata() or {}).get("winnow", "{}").encode(), path)
    except SafetensorError as error:
        raise WinnowError(f"{path} is damaged ({error}). Delete it and run again.") from error


def _parse_record(content: bytes, path: Path) -> dict[str, Any]:
    try:
        return unstamp(json.loads(content), path)
    except ValueError as error:
        raise WinnowError(f"{path} is damaged ({error}). Delete it and run again.") from error
