"""Read plain text, with a row per line, paragraph or file."""

from collections.abc import Callable, Container
from itertools import groupby
from pathlib import Path

from winnow.data.files.base import Numbered, TextStore
from winnow.data.rows.shapes import has_shape
from winnow.data.rows.values import MOST_CHARACTERS, TOO_LONG, parse_json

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
            if first == 1 and (ending := _truer_ending(lines[0])):
                self.warn(1, f"it is read as plain text. To read it by its columns, make its name end in {ending}")
            yield first, {"text": "".join(lines).lstrip("\n").rstrip()}
            first += len(lines)


class Document(TextRows):
    """A Document is a file of source code or markup, which is one row."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "file")


def _truer_ending(line: str) -> str | None:
    """Return the ending that suits a file with this first line. Excel saves TSV as .txt."""
    if "\t" in line and has_shape(line.split("\t"), {}):
        return ".tsv"
    try:
        return ".jsonl" if line.startswith("{") and has_shape(parse_json(line), {}) else None
    except ValueError:
        return None
