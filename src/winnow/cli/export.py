"""`winnow export`: copy a checkpoint, or a run's GGUF files, for publication."""

import argparse
import re
import shlex
import sys
from pathlib import Path

from winnow.model.checkpoint.companions import (
    adapter_files,
    left_out,
    left_out_notice,
    linked_licence,
)
from winnow.run.export.checkpoint import export, model_files
from winnow.run.export.repository import export_run
from winnow.store.checksums import RECORD
from winnow.store.files import read_record

_LOCAL_PATH = re.compile(
    rb"""(?:^|[\s"'=:])(?:~|/(?:home|Users|root|mnt|scratch|tmp|data|workspace))/\w""", re.MULTILINE
)
_LARGEST_SEARCHED = 10**7  # bytes


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("winnow export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder in results/checkpoints, or a results folder")
    parser.add_argument("folder", type=Path, help="the copy; or an existing folder, in which Winnow names the copy")
    given = parser.parse_args(arguments)
    checkpoint = given.checkpoint.expanduser()
    if (checkpoint / "summary.csv").is_file():
        copy, checkpoint = export_run(checkpoint, given.folder.expanduser())
    else:
        copy = export(checkpoint, given.folder.expanduser())
    record = read_record(checkpoint / RECORD)
    if unneeded := sorted({*record.get("left_out", ()), *left_out(checkpoint, model_files(checkpoint, record))}):
        print(left_out_notice(unneeded))
    if adapter_files(checkpoint):
        print("Warning: the original came with an adapter, which Winnow did not merge into it.", file=sys.stderr)
    if (licence := linked_licence(copy)) and not (copy / licence).is_file():
        print(f"Warning: the card links to {licence}, which is missing. Copy it from the original.", file=sys.stderr)
    for name in _files_with_paths(copy):
        print(f"Warning: {copy / name} holds what looks like a local path. Edit or delete it.", file=sys.stderr)
    print(f"Exported to {copy}. Read its README.md, and then publish it:")
    print(f"  {shlex.join(['hf', 'upload', copy.name, str(copy)])}")


def _files_with_paths(copy: Path) -> list[Path]:
    """Return files such as an edited card."""
    files = (path for path in sorted(copy.rglob("*")) if path.is_file() and path.stat().st_size <= _LARGEST_SEARCHED)
    searched = (path for path in files if path.suffix not in (".safetensors", ".gguf", ".model"))
    return [path.relative_to(copy) for path in searched if _LOCAL_PATH.search(path.read_bytes())]
