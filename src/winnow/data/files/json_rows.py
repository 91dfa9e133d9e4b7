"""Read JSON Lines, or one JSON list. Many `.json` files hold JSON Lines, so the content decides."""

import json
from collections.abc import Container
from typing import Any

from winnow.data.files.base import Numbered, TextStore
from winnow.data.rows import Row
from winnow.data.values import RowFault, parse_json
from winnow.errors import WinnowError

MOST_FILE_CHARACTERS = 250_000_000  # of one JSON value, which must be parsed whole


class JsonRows(TextStore):
    def scan(self, wanted: Container[int] | None = None) -> Numbered:
        with self.opened() as file:
            start = file.read(4096).lstrip()
        is_one_value = start.startswith("[") or start.partition("\n")[0].strip() == "{"
        return self._items() if is_one_value else self._lines(wanted)

    def _lines(self, wanted: Container[int] | None) -> Numbered:
        for number, line in self.lines():
            if (wanted is None or number in wanted) and not line.isspace():
                yield number, self._row(number, self._parsed(number, line, "Put one JSON object on each line"))

    def _items(self) -> Numbered:
        with self.opened() as file:
            text = file.read(MOST_FILE_CHARACTERS + 1)
        if len(text) > MOST_FILE_CHARACTERS:
            limit = f"the limit of {MOST_FILE_CHARACTERS:,} characters"
            raise WinnowError(f"{self.path} is one JSON value that is longer than {limit}. Save it as JSON Lines.")
        self.unit = "line"
        self.check_encoding(1, text)
        value = self._parsed(1, text, "Make the file a list of objects, or put one object on each line")
        self.unit = "item"
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            self.check_length(number, item)
            yield number, self._row(number, item)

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
