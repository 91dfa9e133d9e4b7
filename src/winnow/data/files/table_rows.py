"""CSV and TSV. Every cell stays text."""

import csv
from collections.abc import Container
from itertools import chain

from winnow.data.columns import column_key
from winnow.data.files.base import Numbered, TextStore
from winnow.data.values import MOST_CHARACTERS, TOO_LONG

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a spreadsheet may leave any of the others unquoted


class TableRows(TextStore):
    def scan(self, wanted: Container[int] | None = None) -> Numbered:
        csv.field_size_limit(MOST_CHARACTERS)
        lines = self.lines()
        # Excel may name the delimiter on a line of its own.
        filled = (own for own in lines if own[1].strip(f'{_DELIMITERS}" \n') and not own[1].startswith("sep="))
        start, header = next(filled, (1, "\n"))
        delimiter = max((_NO_DELIMITER, *_DELIMITERS), key=lambda own: len(next(csv.reader([header], delimiter=own))))
        reader = csv.reader(chain([header], (line for _, line in lines)), delimiter=delimiter, strict=True)
        number = start
        try:
            names = [column_key(name) for name in next(reader)]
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
