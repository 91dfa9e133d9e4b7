"""Find a table's header, and name the cells below it. CSV, TSV and workbooks share this."""

from collections.abc import Iterable, Iterator, Sequence

from winnow.data.files.base import Numbered, RowStore
from winnow.data.rows.columns import USUAL_NAMES, column_key
from winnow.data.rows.shapes import Columns, has_shape
from winnow.data.rows.values import MOST_CHARACTERS, MOST_COLUMNS, TOO_LONG, TOO_WIDE

Records = Iterator[tuple[int, list[str]]]  # each row's cells, with its number

MOST_TITLE_LINES = 10
_PADDED_COLUMNS = 100
REPEATED_HEADER = "repeats the header"


def header_index(lines: Iterable[Sequence[str]], columns: Columns) -> int:
    """Return which of a table's first lines is its header.

    It is the first whose cells name a known shape. One that has a single cell may be a title above a wider header.
    """
    header, header_width, widest_above = 0, 0, 0
    for index, line in enumerate(lines):
        cells = [column_key(cell) for cell in line[: MOST_COLUMNS + 1] if cell.strip()]
        # A cell of data may read "text" too.
        stands_out = len(cells) > widest_above or 2 * sum(cell in USUAL_NAMES for cell in cells) > len(cells)
        if len(cells) > header_width and stands_out and has_shape(cells, columns):
            header, header_width = index, len(cells)
            if header_width > 1:  # no title; a later header is that of another table
                break
        widest_above = max(widest_above, len(cells))
    return header


def named_rows(store: RowStore, records: Records, columns: Columns) -> Numbered:
    """Yield the records that follow the first, with its cells as their names."""
    names: list[str] | None = None
    for number, cells in records:
        if names is None:
            names = _names(store, number, cells)
            header = set(filter(None, names))
            # A short row is not padded with thousands of columns that would never be read.
            needed = {*names[:_PADDED_COLUMNS], *USUAL_NAMES, *columns.values()} & header
            empty = {name: "" for name in names if name in needed}
        elif _is_header(cells, header):  # as where files were joined, whose columns may be in another order
            names = _names(store, number, list(map(_bare, cells)))
            store.skipped[REPEATED_HEADER] += 1
        else:
            if sum(map(len, cells)) > MOST_CHARACTERS:
                raise store.fault(number, TOO_LONG)
            row = empty | dict(zip(names, cells, strict=False))
            if "" in row or len(cells) > len(names):
                row.pop("", None)
                filled = (place for place, cell in enumerate(cells) if cell.strip())
                row |= {f"column {at + 1}": cells[at] for at in filled if at >= len(names) or not names[at]}
            yield number, row


def _names(store: RowStore, number: int, cells: Sequence[str]) -> list[str]:
    if sum(1 for cell in cells if cell) > MOST_COLUMNS:
        raise store.fault(number, TOO_WIDE)
    names = list(map(column_key, cells))
    store.check_names(number, names)
    return names


def _is_header(cells: Sequence[str], names: set[str]) -> bool:
    found = set()
    for name in filter(None, map(_bare, cells)):
        if name not in names or name in found:
            return False
        found.add(name)
    return len(found) == len(names) > 0


def _bare(cell: str) -> str:
    # A joined file's byte-order mark comes before its first quote, which then stays in the cell.
    return column_key(cell[1:].strip('"') if cell.startswith("\ufeff") else cell)
