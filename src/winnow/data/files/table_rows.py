"""Read CSV and TSV. Every cell stays text."""

import csv
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal

from winnow.data.files.base import Numbered, TextStore
from winnow.data.files.header import MOST_TITLE_LINES, header_index, named_rows
from winnow.data.paths import uncompressed_name
from winnow.data.rows import Columns
from winnow.data.values import MOST_CHARACTERS, TOO_LONG

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a spreadsheet may leave any of the others unquoted
_ROW_SLACK = 2  # a row may take this many times its characters in the file, since quotes are doubled
_STRAY = "a quote does not close within its cell, so each line is a row and all quotes are text"
_FUSED = (
    "a quote opens a cell that holds the next lines, which look like rows. If they are rows, put that cell in quotes "
    "and double the quote within it"
)


@dataclass(frozen=True)
class _Dialect:
    start: int  # the header's line
    delimiter: str
    width: int  # the header's cells
    is_spaced: bool  # after each delimiter, as when typed by hand
    is_tsv: bool
    has_quoting: bool = True


class _BadQuote(Exception):
    def __init__(self, number: int, error: csv.Error) -> None:
        self.number, self.error = number, error


class TableRows(TextStore):
    def __init__(self, path: Path, columns: Columns) -> None:
        super().__init__(path)
        self._columns = columns

    def scan(self, wanted: Container[int] | None = None) -> Numbered:
        return named_rows(self, self._checked_records(), self._columns)

    def _checked_records(self) -> Iterator[tuple[int, list[str]]]:
        dialect = self._dialect
        try:
            for number, cells in self._records(dialect):
                if len(cells) > dialect.width and "".join(cells[dialect.width :]).strip():
                    counts = f"it has {len(cells)} cells, and the header on line {dialect.start} has {dialect.width}"
                    raise self.fault(number, f"{counts}. Put quotes around cells that hold {dialect.delimiter!r}")
                if dialect.delimiter == "\t" and _looks_fused(cells, dialect):
                    self.warn(number, _FUSED)
                yield number, cells
        except _BadQuote as bad:
            cause = f"a quote is unclosed or out of place ({bad.error}). Double each quote inside a quoted cell"
            raise self.fault(bad.number, TOO_LONG if "field limit" in str(bad.error) else cause) from bad.error

    def _records(self, dialect: _Dialect) -> Iterator[tuple[int, list[str]]]:
        """Yield the header's cells and each row's, with their first line."""
        number, length = dialect.start, 0

        def lines() -> Iterator[str]:
            nonlocal length
            for _, line in islice(self.lines(), dialect.start - 1, None):
                if (length := length + len(line)) > _ROW_SLACK * MOST_CHARACTERS:
                    raise csv.Error("field limit")
                yield line

        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE
        reader = csv.reader(
            lines(), delimiter=dialect.delimiter, skipinitialspace=dialect.is_spaced, quoting=quoting, strict=True
        )
        try:
            for cells in reader:
                yield number, cells
                number, length = dialect.start + reader.line_num, 0
        except csv.Error as error:
            raise _BadQuote(number, error) from error

    @cached_property
    def _dialect(self) -> _Dialect:
        """Return how the file is written. Most programs write TSV without quoting, and spreadsheets write it with."""
        csv.field_size_limit(_ROW_SLACK * MOST_CHARACTERS)
        start, header = self._find_header()
        delimiter = _delimiter(header)
        is_spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0
        is_named_tsv = uncompressed_name(self.path).suffix.lower() == ".tsv"
        is_tsv = delimiter == "\t" or (delimiter == _NO_DELIMITER and is_named_tsv)
        dialect = _Dialect(start, delimiter, len(_cells(header, delimiter)), is_spaced, is_tsv)
        may_lack_quoting = '"' not in header and (is_tsv or dialect.width > 1) and self._has_a_row_per_line(dialect)
        return self._with_quoting_checked(dialect) if may_lack_quoting else dialect

    def _with_quoting_checked(self, dialect: _Dialect) -> _Dialect:
        """Return the dialect without quoting if it is TSV whose quotes would join lines or break a cell."""
        suspect = None
        try:
            for number, cells in self._records(dialect):
                # Only a writer that quotes would have doubled a quote within such a cell.
                if not suspect and _looks_fused(cells, dialect) and not any('"' in c for c in cells if "\n" in c):
                    suspect = number
            is_plain = dialect.is_tsv and dialect.width > 1  # with one column, any cell's lines look like rows
        except _BadQuote as bad:
            suspect, is_plain = suspect or bad.number, dialect.is_tsv
        if suspect and (is_plain or not any('""' in line for _, line in self.lines())):
            self.warn(suspect, _STRAY if is_plain else _FUSED)
        return replace(dialect, has_quoting=not (suspect and is_plain))

    def _has_a_row_per_line(self, dialect: _Dialect) -> bool:
        lines = islice(self.lines(), dialect.start, None)
        return all(line.isspace() or line.count(dialect.delimiter) == dialect.width - 1 for _, line in lines)

    def _find_header(self) -> tuple[int, str]:
        """Return the header's line number and text. Excel's `sep=` may stand above it."""
        filled = (
            (number, line)
            for number, line in self.lines()
            if line.strip(f'{_DELIMITERS}" \n') and not line.startswith("sep=")
        )
        lines = list(islice(filled, MOST_TITLE_LINES + 1)) or [(1, "")]
        return lines[header_index((_cells(line, _delimiter(line)) for _, line in lines), self._columns)]


def _looks_fused(cells: list[str], dialect: _Dialect) -> bool:
    """Return whether a row has several lines, most of which would be whole rows without its quotes."""
    if "\n" not in (text := dialect.delimiter.join(cells)):
        return False
    first, *later = filter(str.strip, text.split("\n")) if text.strip() else [""]
    # A line whose only tab opens it is likelier to be indented code.
    whole = [line.count(dialect.delimiter) == dialect.width - 1 and line.rfind("\t") != 0 for line in later]
    return first.count(dialect.delimiter) == dialect.width - 1 and 2 * sum(whole) >= len(whole) > 0


def _delimiter(line: str) -> str:
    present = (delimiter for delimiter in _DELIMITERS if delimiter in line)
    return max((_NO_DELIMITER, *present), key=lambda delimiter: len(_cells(line, delimiter)))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
