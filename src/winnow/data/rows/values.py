"""Read a row's values as text, lists and objects, whether they were stored as such or as JSON in a string."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

MOST_CHARACTERS = 10_000_000  # of a row
MOST_LEVELS = 64  # of lists and objects within each other
MOST_COLUMNS = 10_000

TOO_LONG = f"the row is longer than the limit of {MOST_CHARACTERS:,} characters. Split or remove it"
TOO_WIDE = f"it has more than the limit of {MOST_COLUMNS:,} columns. Remove those that are not to be read"
_TOO_DEEP = f"the row is nested more than the limit of {MOST_LEVELS} levels deep. Flatten or remove it"
# Python refuses to convert thousands of digits.
_DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 100 else digits)


class RowFault(ValueError):
    """A RowFault says what is wrong with a row, and the remedy. Whoever catches it adds the row's place."""


def parse_json(text: str) -> Any:
    """Return the parsed value. What is not JSON raises JSONDecodeError."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise RowFault(_TOO_DEEP) from None
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MOST_LEVELS):
        members = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        if not (level := [member for siblings in members for member in siblings if isinstance(member, list | dict)]):
            return value
    raise RowFault(_TOO_DEEP)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or value in ([], {})  # pandas writes a missing cell as NaN


def as_text(value: Any, name: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise RowFault(f"`{name}` must be text, not a {type(value).__name__}")
    return value if isinstance(value, str) else "" if is_blank(value) else str(value)


def as_list(value: Any, name: str) -> list[Any]:
    """Return the value as a list. A lone object counts as a list of one."""
    value = decoded(value, name)
    if not (is_blank(value) or isinstance(value, list | dict)):
        raise RowFault(f"`{name}` must be a list, not a {type(value).__name__}")
    return [] if is_blank(value) else [value] if isinstance(value, dict) else value


def as_object(value: Any, name: str) -> dict[str, Any]:
    value = decoded(value, name)
    if not (is_blank(value) or isinstance(value, dict)):
        raise RowFault(f"`{name}` must be an object, not a {type(value).__name__}")
    return {} if is_blank(value) else value


def decoded(value: Any, name: str) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) and value.strip() else value
    except json.JSONDecodeError as error:
        remedy = "Write it as JSON, or name the columns to read in `columns`"
        raise RowFault(f"`{name}` is text that is not JSON ({error.msg}). {remedy}") from None


def without_nulls(value: Any) -> Any:
    """Return the value without null entries. Arrow pads each object with nulls for the keys that other rows have."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def some_of(names: Iterable[str], most: int = 10) -> str:
    """Return the first names for a message, and how many more there are."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from strings(member)
    elif isinstance(value, str):
        yield value
