"""Index a source's examples by position, keeping only their row numbers in memory."""

import operator
from array import array
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from winnow.data.files.base import Numbered, RowStore
from winnow.data.files.header import REPEATED_HEADER
from winnow.data.files.json_rows import JsonRows
from winnow.data.files.paths import data_format
from winnow.data.files.table_rows import TableRows
from winnow.data.files.text_rows import Document, TextRows
from winnow.data.rows.cells import is_content, structured
from winnow.data.rows.columns import column_key
from winnow.data.rows.shapes import Columns, Example, HalfExchange, Row, UnknownShape, lacking, misnamed, read_row
from winnow.data.rows.values import RowFault, is_blank, some_of
from winnow.errors import WinnowError

_MOST_SHAPELESS_ROWS = 1000  # before a file in which no row has a shape is refused
_MOST_FILE_WARNINGS = 20


class ListedRows(RowStore):
    unit = "row"

    def __init__(self, name: str, rows: Sequence[Row]) -> None:
        super().__init__(name)
        self._rows = rows

    def scan(self, wanted: Container[int] | None = None) -> Numbered:
        return enumerate(self._rows, 1)


def open_file(path: Path, text_rows: str = "line", columns: Columns | None = None) -> RowStore:
    match data_format(path):
        case "parquet":
            from winnow.data.files.parquet_rows import ParquetRows  # pyarrow is slow to import

            return ParquetRows(path)
        case "workbook":
            from winnow.data.files.workbook_rows import WorkbookRows  # and so is openpyxl

            return WorkbookRows(path, columns or {})
        case "document":
            return Document(path)
        case "table":
            return TableRows(path, columns or {})
        case "text":
            return TextRows(path, text_rows)
    return JsonRows(path, columns or {})


class Corpus:
    """A Corpus gives a source's usable examples by position.

    It reads every row once, so that a broken one is found whatever the seed, and empty ones take no position.

    With `skips_faults`, for rows that the user can't mend, a broken row is counted instead. With `columns_optional`,
    rows that lack the named columns are recognised by their shape. `warnings` says what is unread or in doubt.
    """

    def __init__(
        self,
        stores: Sequence[RowStore],
        columns: Columns | None = None,
        *,
        columns_optional: bool = False,
        skips_faults: bool = False,
    ) -> None:
        self._stores, self._columns = stores, columns or {}
        self._columns_optional, self._skips_faults = columns_optional, skips_faults
        self.skipped: Counter[str] = Counter()
        self.lacked_columns: set[str] = set()
        self._unread_columns: dict[str, None] = {}
        self._file_warnings: list[str] = []
        self._unreadable: dict[str, str] = {}  # a file that is left out -> why
        self._documents = sum(isinstance(store, Document) for store in stores)
        self._numbers = list(map(self._index, stores))
        self._starts = np.cumsum([0, *map(len, self._numbers)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def warnings(self) -> list[str]:
        warnings = self._file_warnings[:_MOST_FILE_WARNINGS]
        if more := len(self._file_warnings) - len(warnings):
            warnings.append(f"There are {more:,} more warnings about its files")
        if files := some_of(self._unreadable):
            cause = next(iter(self._unreadable.values()))
            warnings.append(f"Left out as giving no rows: {files}. The first is {cause}")
        if names := some_of(f"'{name[:60]}'" for name in self._unread_columns):
            warnings.append(f"These columns hold text that is not read: {names}. To read one, name it in `columns`")
        return warnings

    def take(self, positions: Sequence[int]) -> list[Example]:
        """Return the examples at these positions, in one pass over the files that hold them."""
        wanted: dict[int, dict[int, int]] = defaultdict(dict)
        for position, (store, number) in zip(positions, self._locate(positions), strict=True):
            wanted[store][number] = position
        found = {
            numbers[number]: self._read(self._stores[store], row)[0]
            for store, numbers in wanted.items()
            for number, row in self._stores[store].scan(numbers)
            if number in numbers
        }
        return [found[position] for position in positions]

    def refuse(self, position: int, fault: RowFault) -> None:
        """Raise an error that names the faulty row, or count the row if faults are skipped."""
        ((store, number),) = self._locate([position])
        self._refuse(self._stores[store], number, fault)

    def _locate(self, positions: Sequence[int]) -> list[tuple[int, int]]:
        stores = np.searchsorted(self._starts, positions, side="right") - 1
        offsets = (positions - self._starts[stores]).tolist()
        return [(store, self._numbers[store][offset]) for store, offset in zip(stores.tolist(), offsets, strict=True)]

    def _read(self, store: RowStore, row: Row) -> tuple[Example, list[str]]:
        if isinstance(store, Document):  # it has no columns, and is text even if it spells messages
            return Example(text=row["text"]), []
        if self._columns and self._columns_optional and (absent := lacking(row, self._columns)):
            self.lacked_columns.update(absent)
            return read_row(row)
        return read_row(row, self._columns)

    def _index(self, store: RowStore) -> "array[int]":
        numbers, skipped = array("q"), self.skipped.copy()
        try:
            numbers.extend(self._usable_numbers(store))
        except WinnowError as error:
            if numbers or not self._may_hold_no_rows(store):
                raise
            self.skipped = skipped + Counter({"a file that can't be read as rows": 1})
            self._unreadable[str(store.name)] = str(error).removesuffix(".")
        self.skipped.update(store.skipped)
        self._file_warnings += store.warnings.values()
        return numbers

    def _may_hold_no_rows(self, store: RowStore) -> bool:
        """Return whether the file may be one of the settings and fixtures that lie among source code."""
        if not self._documents or len(self._stores) == 1:
            return False
        is_usual = isinstance(store, Document) or (isinstance(store, JsonRows) and store.may_be_settings)
        return is_usual or 2 * self._documents > len(self._stores)

    def _note_unread(self, row: Row, columns: list[str], content: str) -> None:
        for name in columns:
            if name not in self._unread_columns and is_content(column_key(name), value := row[name]):
                # Many datasets repeat a turn in a column, or write an empty list as text.
                is_repeat = isinstance(value, str) and value.strip() in content
                if not (is_repeat or is_blank(structured(value))):
                    self._unread_columns[name] = None

    def _usable_numbers(self, store: RowStore) -> Iterator[int]:
        names: dict[str, Any] = {}  # the columns of the rows that have a shape
        shapeless: dict[frozenset[str], tuple[int, UnknownShape]] = {}
        for count, (number, row) in enumerate(store.scan()):
            if len(row) > 1 and all(map(operator.eq, row, row.values())):  # converted from joined tables
                self.skipped[REPEATED_HEADER] += 1
                continue
            try:
                example, unread = self._read(store, row)
                self._note_unread(row, unread, content := example.content)
                if content.strip():
                    names.update(row)
                    yield number
                else:
                    self.skipped["empty"] += 1
            except UnknownShape as fault:
                shapeless.setdefault(frozenset(row), (number, fault))
                self.skipped["lacks a column"] += 1
                if not names and count > _MOST_SHAPELESS_ROWS:
                    break
            except RowFault as fault:
                self._refuse(store, number, fault)
        # JSON leaves out a key where a table would have an empty cell.
        for columns, (number, unknown) in shapeless.items():
            if not (names and (self._skips_faults or columns <= names.keys())):
                raise store.fault(number, unknown)
        if isinstance(store, Document):
            return
        if names and (absent := sorted(set(self._columns.values()) - set(map(column_key, names)))):
            if not self._columns_optional:
                raise WinnowError(f"{store.name}: {misnamed(absent[0], names)}.")
            self.lacked_columns.update(absent)

    def _refuse(self, store: RowStore, number: int, fault: RowFault) -> None:
        if not (self._skips_faults or isinstance(fault, HalfExchange)):
            raise store.fault(number, fault) from fault
        self.skipped[str(fault).partition(". ")[0][:100]] += 1
