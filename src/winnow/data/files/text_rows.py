"""Read plain text, with a row per line, paragraph or file."""

from collections.abc import Callable, Container
from itertools import groupby
from pathlib import Path

from winnow.data.files.base import Numbered, TextStore
from winnow.data.values import MOST_CHARACTERS, TOO_LONG

# From a line's number and text, what the lines of one row have in common.
_RUNS: dict[str, Callable[[tuple[int, str]], object]] = {
    "line": lambda line: line[0],
    "paragraph": lambda line: line[1].isspace(),
    "file": lambda line: None,
}


class TextRows(TextStore):
    def __init__(self, path: Path, row_per: str) -> None:
        super().__init__(path)
        self._run = _RUNS[row_per]

    def scan(self, wanted: Container[int] | None = None) -> Numbered:
        first = 1
        for _, run in groupby(self.lines(), self._run):
            lines, length = [], 0
            for _, line in run:
                lines.append(line)
                if (length := length + len(line)) > MOST_CHARACTERS + 1:
                    raise self.fault(first, TOO_LONG)
            yield first, {"text": "".join(lines).lstrip("\n").rstrip()}
            first += len(lines)
