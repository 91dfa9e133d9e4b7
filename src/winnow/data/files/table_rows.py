"""Read CSV and TSV. Every cell stays text."""

import csv
from collections.abc import Container
from itertools import islice
from pathlib import Path

from winnow.data.columns import USUAL_NAMES, column_key
from winnow.data.files.base import Numbered, TextStore
from winnow.data.rows import Columns, has_shape
from winnow.data.values import MOST_CHARACTERS, TOO_LONG

_MOST_TITLE_LINES = 10
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a spreadsheet may leave any of the others unquoted


class TableRows(TextStore):
    def __init__(self, path: Path, columns: Columns) -> None:
        super().__init__(path)
        self._columns = columns

    def scan(self, wanted: Container[int] | None = None) -> Numbered:
        csv.field_size_limit(MOST_CHARACTERS)
        start, header = self._find_header()
        delimiter, lines = _delimiter(header), (line for _, line in islice(self.lines(), start - 1, None))
        is_spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0  # as when typed by hand
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        number = start
        try:
            names = [column_key(name) for name in next(reader, [])]
            if repeated := [name for name in names if name and names.count(name) > 1]:
                raise self.fault(start, f"two columns are named '{repeated[0]}'. Rename one")
            number = start + reader.line_num
            for cells in reader:
                if any(cell.strip() for cell in cells[len(names) :]):
                    counts = f"it has {len(cells)} cells, and the header on line {start} has {len(names)}"
                    raise self.fault(number, f"{counts}. Put quotes around cells that hold {delimiter!r}")
                self.check_length(number, cells)
                yield number, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
                number = start + reader.line_num
        except csv.Error as error:
            quoting = f"a quote is unclosed or out of place ({error}). Double each quote inside a quoted cell"
            raise self.fault(number, TOO_LONG if "field limit" in str(error) else quoting) from error

    def _find_header(self) -> tuple[int, str]:
        """Return the header's line number and text.

        It is the widest line whose cells name a known shape, since a title or Excel's `sep=` may stand above it.
        """
        filled = (
            (number, line)
            for number, line in self.lines()
            if line.strip(f'{_DELIMITERS}" \n') and not line.startswith("sep=")
        )
        lines = list(islice(filled, _MOST_TITLE_LINES + 1)) or [(1, "")]
        header, header_width, widest_above = lines[0], 0, 0
        for number, line in lines:
            cells = [column_key(cell) for cell in _cells(line, _delimiter(line)) if cell.strip()]
            # A cell of data may read "text" too.
            stands_out = len(cells) > widest_above or 2 * sum(cell in USUAL_NAMES for cell in cells) > len(cells)
            if len(cells) > header_width and stands_out and has_shape(cells, self._columns):
                header, header_width = (number, line), len(cells)
            widest_above = max(widest_above, len(cells))
        return header


def _delimiter(line: str) -> str:
    return max((_NO_DELIMITER, *_DELIMITERS), key=lambda delimiter: len(_cells(line, delimiter)))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
