"""Open compressed files, and refuse those that expand further than data does."""

import bz2
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from winnow.errors import WinnowError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FREE_BYTES = 50_000_000  # that any file may expand to
# Past those, the most bytes per stored byte. Text gives 3 to 10. Rows that repeat a long system prompt give up to 137
# with deflate, which gzip and xlsx use, and some hundreds with the others.
DEFLATE_RATIO, OTHER_RATIO = 150, 1000
_LINE_BYTES = 32  # added for each line, which takes time to read however short it is
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)

_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".zst": zstd.open,
    ".zstd": zstd.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def decompressed(path: Path, stored: BinaryIO) -> BinaryIO:
    opener = _OPENERS.get(path.suffix.lower())
    return opener(stored) if opener else stored


def check_compression(path: Path) -> None:
    """Refuse a file that expands too far. Nothing is parsed, which would take a hundred times as long to get there."""
    if path.suffix.lower() not in _OPENERS:
        return
    ratio, expanded = DEFLATE_RATIO if path.suffix.lower() == ".gz" else OTHER_RATIO, 0
    with path.open("rb") as stored, decompressed(path, stored) as file:
        while chunk := file.read(2**20):
            expanded += len(chunk) + _LINE_BYTES * chunk.count(b"\n")
            check_expansion(path, expanded, stored.tell(), ratio, "If it is real data, decompress it first")


def check_expansion(name: object, expanded_bytes: int, stored_bytes: int, ratio: int, remedy: str) -> None:
    if expanded_bytes > max(FREE_BYTES, ratio * stored_bytes):
        limit = f"the limit of {ratio:,} times its size, or {FREE_BYTES / 1e6:g} MB where that is more"
        raise WinnowError(f"{name} expands past {limit}. {remedy}.")
