"""Save a job's tensors in files of bounded size, and check them as they are read back.

The index is written last and names the files, so a kill at any moment leaves the earlier snapshot whole.
"""

import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from winnow.errors import WinnowError
from winnow.model.tensors.files import Pending, as_bytes, read_tensors, split_by_size, write_tensors
from winnow.store.files import fingerprint, read_record, write_record

PIECE_BYTES = 2**28  # a file is larger only if one tensor is, and a tensor is at most a batch

_INDEX, _PIECES = "snapshot.json", "snapshot-*.safetensors"


def write_snapshot(folder: Path, tensors: Mapping[str, Pending], record: dict[str, Any]) -> None:
    """Replace the folder's snapshot. One tensor at a time is in memory."""
    files: dict[str, dict[str, int]] = {}  # by file name, each tensor's checksum

    def checksummed(checksums: dict[str, int], name: str) -> Iterator[Tensor]:
        for piece in tensors[name].pieces():
            piece = piece.cpu().contiguous()
            checksums[name] = zlib.crc32(as_bytes(piece), checksums.get(name, 0))
            yield piece

    generation = uuid.uuid4().hex[:8]
    for number, group in enumerate(split_by_size(tensors, PIECE_BYTES)):
        file_name = f"snapshot-{generation}-{number}.safetensors"
        checksums = files[file_name] = {}
        pending = {name: replace(group[name], pieces=partial(checksummed, checksums, name)) for name in group}
        write_tensors(folder / file_name, pending)
    write_record(folder / _INDEX, {"record": record, "files": files, "digest": fingerprint(record, files)})
    _delete_pieces(folder, keeps=files.__contains__)


def snapshot_record(folder: Path) -> dict[str, Any] | None:
    """Return the snapshot's record, or None if there is no snapshot. Damage raises a `WinnowError`."""
    return _read_index(folder)["record"] if (folder / _INDEX).exists() else None


def snapshot_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield a copy of each tensor, with one file mapped at a time. Damage raises a `WinnowError`."""
    files = _read_index(folder)["files"]
    _delete_pieces(folder, keeps=files.__contains__)  # of a later save that was killed
    for file_name, checksums in files.items():
        if not (path := folder / file_name).exists():
            raise WinnowError(f"{path} is missing")
        tensors = read_tensors(path)[0]
        for name, checksum in checksums.items():
            if name not in tensors or zlib.crc32(as_bytes(tensors[name])) != checksum:
                raise WinnowError(f"{path} is damaged")
            yield name, tensors.pop(name).clone()


def delete_snapshot(folder: Path) -> None:
    """Delete the snapshot, and any files of one that was not finished."""
    (folder / _INDEX).unlink(missing_ok=True)
    _delete_pieces(folder, keeps=lambda _: False)


def _read_index(folder: Path) -> dict[str, Any]:
    index = read_record(folder / _INDEX)
    if index.get("digest") != fingerprint(index.get("record"), index.get("files")):
        raise WinnowError(f"{folder / _INDEX} is damaged")
    return index


def _delete_pieces(folder: Path, keeps: Callable[[str], bool]) -> None:
    for path in folder.glob(_PIECES):
        if not keeps(path.name):
            path.unlink()
