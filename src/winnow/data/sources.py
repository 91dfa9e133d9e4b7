"""A source's rows, by position, from JSON Lines files or from `datasets`' cache."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from winnow.errors import WinnowError

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Rows:
    count: int
    read: Callable[[int], Row]
    place: Callable[[int], str]  # where a user finds that row


def numbered_rows(name: str, rows: Sequence[Row]) -> Rows:
    return Rows(len(rows), rows.__getitem__, lambda index: f"{name}, row {index + 1}")


def arrow_rows(name: str, files: Sequence[str]) -> Rows:
    from datasets import Dataset, concatenate_datasets  # slow to import, and only Hub sources need it

    return numbered_rows(name, concatenate_datasets([Dataset.from_file(file) for file in files]))


def json_lines_rows(files: Sequence[Path]) -> Rows:
    """Checks every line, and keeps only where each starts."""
    starts: list[tuple[Path, int, int]] = []
    for path in files:
        with path.open("rb") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                if _parse_line(line, f"{path}, line {number}") is not None:
                    starts.append((path, number, offset))
                offset += len(line)

    def place(index: int) -> str:
        return f"{starts[index][0]}, line {starts[index][1]}"

    def read(index: int) -> Row:
        path, _, offset = starts[index]
        with path.open("rb") as file:
            file.seek(offset)
            return _parse_line(file.readline(), place(index)) or {}

    return Rows(len(starts), read, place)


def _parse_line(line: bytes, place: str) -> Row | None:
    try:
        text = line.decode("utf-8-sig")
        if not text.strip():
            return None
        row = json.loads(text)
    except UnicodeDecodeError as error:
        raise WinnowError(f"{place} is not UTF-8 text. Save the file as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise WinnowError(f"{place} is not JSON ({cause}). Put one JSON object on each line.") from error
    if not isinstance(row, dict):
        raise WinnowError(f"{place} holds a {type(row).__name__}. Put one JSON object on each line.")
    return row
