"""Index a source's examples by position, keeping only their row numbers in memory."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from winnow.data.columns import column_key
from winnow.data.files.base import Numbered, RowStore
from winnow.data.files.json_rows import JsonRows
from winnow.data.files.table_rows import TableRows
from winnow.data.files.text_rows import TextRows
from winnow.data.paths import data_format
from winnow.data.rows import Columns, Example, HalfExchange, Row, UnknownShape, lacking, misnamed, recognise
from winnow.data.values import RowFault
from winnow.errors import WinnowError

_MOST_SHAPELESS_LINES = 1000  # lines, before a file in which no row has a shape is refused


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
        case "table":
            return TableRows(path, columns or {})
        case "text":
            return TextRows(path, text_rows)
    return JsonRows(path)


class Corpus:
    """A Corpus gives a source's usable examples by position.

    It reads every row once, so that a broken one is found whatever the seed, and empty ones take no position.

    With `skips_faults`, for rows that the user can't mend, a broken row is counted instead. With `columns_optional`,
    rows that lack the named columns are recognised by their shape.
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
        self._numbers = [array("q", self._usable_numbers(store)) for store in stores]
        self._starts = np.cumsum([0, *map(len, self._numbers)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, positions: Sequence[int]) -> list[Example]:
        """Return the examples at these positions, in one pass over the files that hold them."""
        wanted: dict[int, dict[int, int]] = defaultdict(dict)
        for position, (store, number) in zip(positions, self._locate(positions), strict=True):
            wanted[store][number] = position
        found = {
            numbers[number]: self._recognise(row)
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

    def _recognise(self, row: Row) -> Example:
        if self._columns and self._columns_optional and (absent := lacking(row, self._columns)):
            self.lacked_columns.update(absent)
            return recognise(row)
        return recognise(row, self._columns)

    def _usable_numbers(self, store: RowStore) -> Iterator[int]:
        names: dict[str, Any] = {}  # the columns of the rows that have a shape
        shapeless: dict[frozenset[str], tuple[int, UnknownShape]] = {}
        for number, row in store.scan():
            try:
                if self._recognise(row).content.strip():
                    names.update(row)
                    yield number
                else:
                    self.skipped["empty"] += 1
            except UnknownShape as fault:
                shapeless.setdefault(frozenset(row), (number, fault))
                self.skipped["lacks a column"] += 1
                if not names and number > _MOST_SHAPELESS_LINES:
                    break
            except RowFault as fault:
                self._refuse(store, number, fault)
        # JSON leaves out a key where a table would have an empty cell.
        for columns, (number, unknown) in shapeless.items():
            if not (names and (self._skips_faults or columns <= names.keys())):
                raise store.fault(number, unknown)
        if names and (absent := sorted(set(self._columns.values()) - set(map(column_key, names)))):
            if not self._columns_optional:
                raise WinnowError(f"{store.name}: {misnamed(absent[0], names)}.")
            self.lacked_columns.update(absent)

    def _refuse(self, store: RowStore, number: int, fault: RowFault) -> None:
        if not (self._skips_faults or isinstance(fault, HalfExchange)):
            raise store.fault(number, fault) from fault
        self.skipped[str(fault).partition(". ")[0][:100]] += 1
