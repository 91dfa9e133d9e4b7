"""Define what all formats share: the numbering of rows, and the reading of UTF-8 lines."""

import io
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from winnow.data.files.compression import READ_ERRORS, check_compression, decompressed
from winnow.data.files.paths import LFS_POINTER
from winnow.data.rows.shapes import Row
from winnow.data.rows.values import MOST_CHARACTERS, TOO_LONG, strings
from winnow.errors import WinnowError, first_line

Numbered = Iterator[tuple[int, Row]]


class RowStore(ABC):
    """A RowStore gives rows with the numbers that a user would look for: their first line, or else their position."""

    unit = "line"

    def __init__(self, name: object) -> None:
        self.name = name
        # Every scan finds these again, so they are read after the first.
        self.skipped: Counter[str] = Counter()  # what is not given as a row, by reason
        self.warnings: dict[str, str] = {}  # the first of each kind

    @abstractmethod
    def scan(self, wanted: Container[int] | None = None) -> Numbered:
        """Yield each row with its number. `wanted` only saves work: other rows may come too."""

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def fault(self, number: int, cause: object) -> WinnowError:
        return WinnowError(f"{self.place(number)}: {cause}.")

    def warn(self, number: int, cause: str) -> None:
        self.warnings.setdefault(cause, f"{self.place(number)}: {cause}")

    def check_names(self, number: int, columns: Iterable[str]) -> None:
        if repeated := [name for name, count in Counter(columns).items() if name and count > 1]:
            raise self.fault(number, f"two columns are named '{repeated[0]}'. Rename one")

    def check_length(self, number: int, value: Any) -> None:
        if sum(map(len, strings(value))) > MOST_CHARACTERS:
            raise self.fault(number, TOO_LONG)


class TextStore(RowStore):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path, self._is_checked = path, False

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        try:
            if not self._is_checked:
                check_compression(self.path)
                self._is_checked = True
            # Bytes that are not UTF-8 are let through, so that `check_encoding` can name their line.
            with (
                self.path.open("rb") as stored,
                io.TextIOWrapper(decompressed(self.path, stored), "utf-8-sig", "surrogateescape") as file,
            ):
                yield file
        except READ_ERRORS as error:
            raise WinnowError(f"{self.path} can't be read ({first_line(error)}). Copy or save it again.") from error

    def lines(self) -> Iterator[tuple[int, str]]:
        with self.opened() as file:
            for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 2), ""), 1):
                if len(line) > MOST_CHARACTERS + 1:
                    raise self.fault(number, TOO_LONG)
                if number == 1 and line.startswith(LFS_POINTER):
                    raise self.fault(number, "it is a git-lfs pointer, and not the data. Run `git lfs pull`")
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
