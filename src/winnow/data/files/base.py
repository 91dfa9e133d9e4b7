"""Define what all formats share: the numbering of rows, and the reading of UTF-8 lines."""

import gzip
import zlib
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from winnow.data.rows import Row
from winnow.data.values import MOST_CHARACTERS, TOO_LONG, strings
from winnow.errors import WinnowError, first_line

Numbered = Iterator[tuple[int, Row]]


class RowStore(ABC):
    """A RowStore gives rows with the numbers that a user would look for: their first line, or else their position."""

    unit = "line"

    def __init__(self, name: object) -> None:
        self.name = name

    @abstractmethod
    def scan(self, wanted: Container[int] | None = None) -> Numbered:
        """Yield each row with its number. `wanted` only saves work: other rows may come too."""

    def fault(self, number: int, cause: object) -> WinnowError:
        return WinnowError(f"{self.name}, {self.unit} {number}: {cause}.")

    def check_length(self, number: int, value: Any) -> None:
        if sum(map(len, strings(value))) > MOST_CHARACTERS:
            raise self.fault(number, TOO_LONG)


class TextStore(RowStore):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            # Bytes that are not UTF-8 are let through, so that `check_encoding` can name their line.
            with opener(self.path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
                yield file
        except (OSError, EOFError, zlib.error) as error:
            raise WinnowError(f"{self.path} can't be read ({first_line(error)}). Copy or save it again.") from error

    def lines(self) -> Iterator[tuple[int, str]]:
        with self.opened() as file:
            for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 2), ""), 1):
                if len(line) > MOST_CHARACTERS + 1:
                    raise self.fault(number, TOO_LONG)
                self.check_encoding(number, line)
                yield number, line

    def check_encoding(self, first_line: int, text: str) -> None:
        fault = text.find("\0", 0, 2)  # as in UTF-16
        try:
            text.encode()
        except UnicodeEncodeError as error:
            fault = error.start
        if fault >= 0:
            raise self.fault(first_line + text.count("\n", 0, fault), "it is not UTF-8 text. Save the file as UTF-8")
