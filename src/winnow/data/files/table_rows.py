"""Read CSV and TSV. Every cell stays text.

pandas and pyarrow give no line numbers, and drop a misplaced quote in silence, so the standard library parses them.
"""

import csv
from collections.abc import Container, Iterator
from itertools import islice
from pathlib import Path

from winnow.data.files.base import Numbered, TextStore
from winnow.data.files.header import MOST_TITLE_LINES, Records, header_index, named_rows
from winnow.data.files.paths import uncompressed_name
from winnow.data.files.stray_quotes import JoinedRows
from winnow.data.rows.shapes import Columns
from winnow.data.rows.values import MOST_CHARACTERS, TOO_LONG

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a spreadsheet may leave any of the others unquoted
_MOST_WRITTEN = 2 * MOST_CHARACTERS  # of a row in the file, where its quotes are doubled
_TELLING_ROWS = 3
_STRAY = "a quote does not close within its cell, so each line is a row and all quotes are text"
_JOINED = (
    "a quote opens a cell that holds the next lines, which look like rows. If they are rows, put that cell in quotes "
    "and double the quote within it"
)


class TableRows(TextStore):
    def __init__(self, path: Path, columns: Columns) -> None:
        super().__init__(path)
        self._columns = columns
        self._start = 0  # the header's line, once it is found
        self._line = 0  # on which the record that is being read begins

    def scan(self, wanted: Container[int] | None = None) -> Numbered:
        if not self._start:
            self._find_dialect()
        return named_rows(self, self._checked_records(), self._columns)

    def _checked_records(self) -> Records:
        joined = self._joined_rows()
        try:
            for number, cells in self._records():
                if "".join(cells[self._width :]).strip():
                    counts = f"it has {len(cells)} cells, and the header on line {self._start} has {self._width}"
                    raise self.fault(number, f"{counts}. Put quotes around cells that hold {self._delimiter!r}")
                joined.add(number, cells)
                yield number, cells
        except csv.Error as error:
            cause = f"a quote is unclosed or out of place ({error}). Double each quote inside a quoted cell"
            raise self.fault(self._line, TOO_LONG if "field limit" in str(error) else cause) from error
        if stray := joined.likely_stray():
            raise self.fault(stray, f"{_JOINED}. If they are one cell, save the table as .xlsx or JSON Lines")
        if stray := joined.possible_stray():
            self.warn(stray, _JOINED)

    def _records(self) -> Records:
        """Yield the header's cells and each row's, with their first line."""
        self._line, length = self._start, 0

        def lines() -> Iterator[str]:
            nonlocal length
            for _, line in islice(self.lines(), self._start - 1, None):
                if (length := length + len(line)) > _MOST_WRITTEN:  # the csv module limits cells, and not rows
                    raise csv.Error("field limit")
                yield line

        reader = csv.reader(
            lines(), delimiter=self._delimiter, quotechar=self._quote, skipinitialspace=self._is_spaced, strict=True
        )
        for cells in reader:
            yield self._line, cells
            self._line, length = self._start + reader.line_num, 0

    def _find_dialect(self) -> None:
        """Find the header, which tells how the file is written. Excel's `sep=` may stand above it."""
        csv.field_size_limit(_MOST_WRITTEN)
        filled = (line for line in self.lines() if line[1].strip(f'{_DELIMITERS}" \n') and line[1][:4] != "sep=")
        top = list(islice(filled, MOST_TITLE_LINES + 1)) or [(1, "")]
        self._start, header = top[header_index((_split(line)[1] for _, line in top), self._columns)]
        self._delimiter, names = _split(header)
        self._width = len(names)
        self._is_spaced = self._looks_typed(header)
        self._quote: str | None = '"'
        is_named_tsv = uncompressed_name(self.path).suffix.lower() == ".tsv"
        is_tsv = self._delimiter == "\t" or (self._delimiter == _NO_DELIMITER and is_named_tsv)
        if is_tsv and '"' not in header and (stray := self._unquoted_line()):
            self.warn(stray, _STRAY)
            self._quote = None

    def _looks_typed(self, line: str) -> bool:
        """Return whether a space follows each delimiter."""
        return line.count(f"{self._delimiter} ") == line.count(self._delimiter) > 0

    def _joined_rows(self) -> JoinedRows:
        first_rows = islice(self.lines(), self._start, self._start + _TELLING_ROWS)
        are_spaced = (
            self._looks_typed(line) and line.count(self._delimiter) == self._width - 1 for _, line in first_rows
        )
        return JoinedRows(self._delimiter, self._width, self._is_spaced or all(are_spaced))

    def _unquoted_line(self) -> int | None:
        """Return a line which shows that a TSV has no quoting. Most programs write none, and spreadsheets do."""
        lines = islice(self.lines(), self._start, None)
        if not all(line.isspace() or line.count(self._delimiter) == self._width - 1 for _, line in lines):
            return None
        joined, broken = self._joined_rows(), None
        try:
            for number, cells in self._records():
                joined.add(number, cells)
        except csv.Error:
            broken = self._line
        # With one column, any cell's lines look like rows.
        return next(iter(joined.suspects), broken) if self._width > 1 else broken


def _split(line: str) -> tuple[str, list[str]]:
    """Return the delimiter that gives a line the most cells, and those."""
    delimiters = (_NO_DELIMITER, *(sign for sign in _DELIMITERS if sign in line))
    splits = ((sign, next(csv.reader([line], delimiter=sign, skipinitialspace=True))) for sign in delimiters)
    return max(splits, key=lambda split: len(split[1]))
