"""Read JSON Lines, or one JSON value. Many `.json` files hold JSON Lines, so the content decides."""

import json
from collections.abc import Container, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from winnow.data.files.base import Numbered, TextStore
from winnow.data.files.json_layouts import table_in
from winnow.data.files.paths import uncompressed_name
from winnow.data.rows.shapes import Columns, Row
from winnow.data.rows.values import MOST_CHARACTERS, RowFault, parse_json, some_of
from winnow.errors import WinnowError

# Of one JSON value, which must be parsed whole. A list or object takes about 200 bytes, however short its text.
MOST_FILE_CHARACTERS, MOST_FILE_BRACKETS = 250_000_000, 10_000_000


class JsonRows(TextStore):
    def __init__(self, path: Path, columns: Columns) -> None:
        super().__init__(path)
        self._columns = columns
        self._is_named_json = uncompressed_name(path).suffix.lower() == ".json"
        self.may_be_settings = False  # it is one object, as far as it has been read

    def scan(self, wanted: Container[int] | None = None) -> Numbered:
        return self._items() if self._is_one_value else self._lines(wanted)

    @cached_property
    def _is_one_value(self) -> bool:
        with self.opened() as file:
            start = file.read(4096).lstrip()
            if not start.startswith("{"):
                return start.startswith("[")
            line, _, rest = (start + file.readline(MOST_CHARACTERS)).partition("\n")
            if len(line) > MOST_CHARACTERS:
                return self._is_named_json
            if line.strip() == "{" or not (rest + file.read(4096)).strip():
                return True
        try:
            parse_json(line.rstrip())
        except ValueError as error:  # `_lines` reports any but that the value goes on
            return self._is_named_json and isinstance(error, json.JSONDecodeError) and error.pos == len(error.doc)
        return False

    def _lines(self, wanted: Container[int] | None) -> Numbered:
        for number, line in self.lines():
            # Files that were joined keep their byte-order marks.
            if (wanted is None or number in wanted) and (line := line.lstrip("\ufeff")) and not line.isspace():
                yield number, self._row(number, self._parsed(number, line, "Put one JSON object on each line"))

    def _items(self) -> Numbered:
        first_line, value = self._value()
        number = 0
        try:
            if (items := value if isinstance(value, list) else self._table(value)) is None:
                self.check_length(first_line, value)
                yield first_line, value
                return
            self.unit = "item"
            for number, item in enumerate(items, 1):
                self.check_length(number, item)
                yield number, self._row(number, item)
        except RowFault as fault:
            raise self.fault(number + 1, fault) from fault

    def _table(self, value: dict[str, Any]) -> Iterable[Any] | None:
        rows, others = table_in(value, self._columns) or (None, [])
        if others:
            self.warnings["lists"] = f"{self.name}: these lists hold no rows, and are left out: {some_of(others)}"
        return rows

    def _value(self) -> tuple[int, Any]:
        """Return the line on which the file's value begins, and the value."""
        with self.opened() as file:
            text = file.read(MOST_FILE_CHARACTERS + 1)
        if len(text) > MOST_FILE_CHARACTERS or text.count("{") + text.count("[") > MOST_FILE_BRACKETS:
            limit = f"the limit of {MOST_FILE_CHARACTERS:,} characters or {MOST_FILE_BRACKETS:,} opening brackets"
            raise WinnowError(f"{self.path} is one JSON value that is past {limit}. Save it as JSON Lines.")
        self.unit = "line" if self.unit == "item" else self.unit
        self.may_be_settings = self._is_named_json and text[:4096].lstrip().startswith("{")
        self.check_encoding(1, text)
        value = self._parsed(1, text, "Make the file a list of objects, or put one object on each line")
        return 1 + text.count("\n", 0, max(0, text.find("{"))), value

    def _parsed(self, first_line: int, text: str, remedy: str) -> Any:
        try:
            return parse_json(text.rstrip())
        except json.JSONDecodeError as error:
            raise self.fault(first_line + error.lineno - 1, f"it is not JSON ({error.msg}). {remedy}") from error
        except RowFault as error:
            raise self.fault(first_line, error) from error

    def _row(self, number: int, value: Any) -> Row:
        if not isinstance(value, dict):
            raise self.fault(number, f"it holds a {type(value).__name__}. Make each row a JSON object")
        return value
