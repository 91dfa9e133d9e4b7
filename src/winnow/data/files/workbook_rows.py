"""Read the sheets of an Excel workbook, a row at a time, where pandas would load them whole. Cells become text."""

import warnings
import zipfile
from collections.abc import Container
from contextlib import closing
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from winnow.data.files.base import Numbered, RowStore
from winnow.data.files.compression import DEFLATE_RATIO, OTHER_RATIO, check_expansion
from winnow.data.files.header import MOST_TITLE_LINES, Records, header_index, named_rows
from winnow.data.rows.shapes import Columns, has_shape
from winnow.errors import WinnowError, first_line

_SHEET_ROWS = 2**20  # Excel's limit. A row's number counts this many for each sheet before it
_CELL_BYTES = 16
_REMEDY = "If it is real data, save it as CSV"

warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which it could not save again


class WorkbookRows(RowStore):
    def __init__(self, path: Path, columns: Columns) -> None:
        super().__init__(path)
        self.path, self._columns = path, columns

    def place(self, number: int) -> str:
        sheet, row = divmod(number - 1, _SHEET_ROWS)
        return f"{self.name}, sheet '{self._titles[sheet]}', row {row + 1}"

    def scan(self, wanted: Container[int] | None = None) -> Numbered:
        try:
            self._stored_bytes, self._expanded_bytes = self.path.stat().st_size, 0
            with zipfile.ZipFile(self.path) as archive:  # which never gives more of a member than its stated size
                expanded = sum(member.file_size for member in archive.infolist())
            check_expansion(self.path, expanded, self._stored_bytes, DEFLATE_RATIO, _REMEDY)
            with self._book(computed=True) as values, self._book(computed=False) as formulas:
                self._titles = [sheet.title for sheet in values.worksheets]
                for records in self._tables(values, formulas):
                    yield from named_rows(self, records, self._columns)
        except WinnowError:
            raise
        except Exception as error:  # openpyxl has no error class for a damaged file
            cause = f"can't be read as a workbook ({first_line(error)})"
            raise WinnowError(f"{self.path} {cause}. Save it again, without a password.") from error

    def _book(self, computed: bool) -> Any:
        return closing(load_workbook(self.path, read_only=True, data_only=computed, keep_links=False))

    def _tables(self, values: Any, formulas: Any) -> list[Records]:
        """Return the records, from the header on, of each visible sheet that has a known shape."""
        known: list[Records] = []
        others: list[tuple[int, str, Records]] = []
        for index, sheet in enumerate(values.worksheets):
            records = self._records(index * _SHEET_ROWS, sheet, formulas.worksheets[index])
            if not (top := list(islice(records, MOST_TITLE_LINES + 1))):
                continue
            top = top[header_index((cells for _, cells in top), self._columns) :]
            number, header = top[0]
            if sheet.sheet_state != "visible":
                self.warn(number, f"the hidden sheet '{sheet.title}' is left out")
            elif has_shape(header, self._columns):
                known.append(chain(top, records))
            else:
                others.append((number, sheet.title, chain(top, records)))
        if others and not known:  # the first is refused with the names of its columns
            known = [others.pop(0)[2]]
        for number, title, _ in others:
            self.warn(number, f"the sheet '{title}' is left out, since its columns match no known shape")
        return known

    def _records(self, offset: int, values: Any, formulas: Any) -> Records:
        values.reset_dimensions()  # some programs state a size that is too small
        formulas.reset_dimensions()
        for number, row in enumerate(zip(values.iter_rows(), formulas.values, strict=True), 1):
            if number > _SHEET_ROWS:
                raise self.fault(offset + _SHEET_ROWS, f"the sheet goes on past Excel's limit. {_REMEDY}")
            texts = list(map(_text, *row))
            # Any number of cells may share one stored text, and those before a row's last need not be stored.
            self._expanded_bytes += sum(map(len, texts)) + _CELL_BYTES * len(texts)
            check_expansion(self.path, self._expanded_bytes, self._stored_bytes, OTHER_RATIO, _REMEDY)
            if any(texts):
                yield offset + number, texts


def _text(cell: Any, written: Any) -> str:
    """Return a cell's text. Text that opens with = is often stored as a formula, whose value is missing or an error."""
    value = cell.value
    if isinstance(written, str) and (cell.data_type == "e" or (value is None and cell.data_type == "n")):
        value = written
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else unescape(str(value)).replace("\r\n", "\n")
