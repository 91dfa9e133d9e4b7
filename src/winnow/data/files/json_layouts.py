"""Find the rows in a JSON object that is a whole table, as pandas and many programs write it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from winnow.data.rows.cells import is_message
from winnow.data.rows.shapes import Columns, has_shape, recognise
from winnow.data.rows.values import RowFault


def table_in(value: dict[str, Any], columns: Columns) -> tuple[Iterable[Any], list[str]] | None:
    """Return the object's rows and the keys whose lists are left out, or None if the object is itself a row."""
    if _is_row(value, columns):
        return None
    members = list(value.values())
    if _is_list_of(value.get("columns"), object) and _is_list_of(value.get("data"), list):  # pandas' split
        return _named(list(map(str, value["columns"])), value["data"]), []
    is_by_column = has_shape(value, columns)
    if _is_list_of(members, dict) and not any(map(is_message, members)):
        is_numbered = all(map(str.isdigit, members[0])) and bool(members[0])
        if is_by_column or is_numbered:  # pandas' default
            return _transposed(value), []
        if all(map(str.isdigit, value)) or has_shape(members[0], columns):  # pandas' index, or rows by their ids
            return members, []
    if is_by_column:
        is_table = _is_list_of(members, list) and len(set(map(len, members))) == 1
        if is_table and not any(is_message(item) for column in members for item in column[:1]):
            return _named(list(value), zip(*members, strict=True)), []
        return None
    lists = {key: member for key, member in value.items() if _is_list_of(member, dict) and not is_message(member[0])}
    # Without a known shape, the longest is refused with the names of its columns.
    chosen = [key for key, rows in lists.items() if any(has_shape(row, columns) for row in rows)]
    chosen = chosen or sorted(lists, key=lambda key: len(lists[key]))[-1:]
    if not chosen:
        return None
    others = [key for key, member in value.items() if key not in chosen and _is_list_of(member, object)]
    return (row for key in chosen for row in lists[key]), others


def _is_row(value: dict[str, Any], columns: Columns) -> bool:
    for named in (columns, None):
        try:
            recognise(value, named)
        except RowFault:
            continue
        return True
    return False


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _transposed(columns: dict[str, dict[str, Any]]) -> Iterable[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, column in columns.items():
        for index, cell in column.items():
            rows[index][name] = cell
    return rows.values()


def _named(names: list[str], records: Iterable[Any]) -> Iterable[dict[str, Any]]:
    for cells in records:
        if len(cells) != len(names):
            raise RowFault(f"it has {len(cells)} cells, and `columns` has {len(names)}. Give it one for each")
        yield dict(zip(names, cells, strict=True))
