"""Record and check the checksums of finished artifacts, so that a damaged one is noticed."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from winnow.errors import WinnowError
from winnow.store.files import NewerFormat, file_stamp, read_record, read_records, read_tensor_record, write_record

RECORD = "winnow.json"  # of a checkpoint
CARD, MODELFILE = "README.md", "Modelfile"  # which are for its publisher to finish, and so have no checksums


def checksum_path(results: Path, artifact: Path) -> Path:
    return results / "seals" / f"{artifact.relative_to(results)}.json"


def record_checksums(results: Path, artifact: Path) -> None:
    """Record the checksums of a file, or of a folder's files."""
    write_record(checksum_path(results, artifact), {"files": _checksums(artifact)})


def file_digests(results: Path, artifact: Path) -> dict[str, str]:
    """Return the digest of each of an artifact's files, as it was recorded or else as it is. A lone file is `.`."""
    try:
        files = read_record(checksum_path(results, artifact))["files"]
    except NewerFormat:
        raise
    except (OSError, WinnowError):  # as in `damage`
        files = _checksums(artifact)
    return {name: digest for name, (_, digest) in files.items()}


def damage(results: Path, artifact: Path) -> str | None:
    """Return what is wrong with an artifact, if anything. A file is read only if its size or times have changed."""
    try:
        recorded = read_record(checksum_path(results, artifact))["files"]
    except NewerFormat:
        raise
    except (OSError, WinnowError):
        # Its job was killed just before recording them, or was of a release without checksums.
        if not (fault := _unreadable(artifact)):
            record_checksums(results, artifact)
        return fault
    touched = {}
    for name, (stamp, digest) in recorded.items():
        if not (path := artifact / name).is_file():
            return f"{path.name} is missing"
        if file_stamp(path) != stamp:
            if path.stat().st_size != stamp[0] or _digest(path) != digest:
                return _unreadable(artifact) or f"{path.name} has changed since it was written"
            touched[name] = [file_stamp(path), digest]
    if touched:
        write_record(checksum_path(results, artifact), {"files": recorded | touched})
    return None


def _unreadable(artifact: Path) -> str | None:
    """Return which file can't be read, if any. A file from a newer Winnow is not damaged, and raises an error."""
    readers = {".json": read_record, ".jsonl": read_records, ".safetensors": read_tensor_record}
    is_checkpoint = artifact.parent.name == "checkpoints"
    files = sorted(artifact.iterdir()) if artifact.is_dir() else [artifact]
    try:
        for path in [artifact / RECORD] if is_checkpoint else files:
            if path.suffix in readers and not path.name.endswith(".rows.jsonl"):
                readers[path.suffix](path)
        if is_checkpoint:
            _open_weights(path := artifact)
    except NewerFormat:
        raise
    except (WinnowError, OSError, SafetensorError, ValueError):
        return f"{path.name} can't be read"
    return None


def _open_weights(checkpoint: Path) -> None:
    """Raise unless each file of a checkpoint's weights is there, and has the size that is recorded for it."""
    record, index = read_record(checkpoint / RECORD), checkpoint / "model.safetensors.index.json"
    if names := [name for key, name in record.get("quantisation", {}).items() if key in ("file", "mmproj")]:
        if sum((checkpoint / name).stat().st_size for name in names) != record["size_bytes"]:
            raise ValueError(names)
        return
    for name in set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else ["model.safetensors"]:
        with safe_open(checkpoint / name, "numpy"):
            pass


def _checksums(artifact: Path) -> dict[str, list[Any]]:
    files = [path for path in (artifact, *artifact.rglob("*")) if path.is_file() and path.name not in (CARD, MODELFILE)]
    return {str(path.relative_to(artifact)): [file_stamp(path), _digest(path)] for path in files}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
