"""Tell a cell of several lines from rows that two stray quotes have joined. Both are valid CSV."""

from dataclasses import dataclass, field

_FEW = 5  # pairs of stray quotes. More would hardly all close before the next opens, which is no valid CSV
_CELLS_PER_HIDDEN_ROW = 20  # of several lines, above which a suspect is taken for one of them


@dataclass
class JoinedRows:
    """Watches a table's records for cells whose lines look like rows."""

    delimiter: str
    width: int  # the header's cells
    is_spaced: bool  # after each delimiter
    suspects: dict[int, int] = field(default_factory=dict)  # a record's first line -> the rows that it may hide
    _widths: set[int] = field(default_factory=set)  # of the records of one line
    _one_line: int = 0
    _several_lines: int = 0  # records that are no suspects

    def add(self, number: int, cells: list[str]) -> None:
        if "\n" not in (text := self.delimiter.join(cells)):
            self._one_line += 1
            self._widths.add(width if (width := self._cells(text)) > 1 else self.width)
        elif rows := self._hidden_rows(text):
            self.suspects[number] = rows
        else:
            self._several_lines += 1

    def likely_stray(self) -> int | None:
        """Return the line of a suspect that hides more rows than the table has other cells of several lines."""
        if self.width > 1:
            return self._first_above(self._several_lines + len(self.suspects) - 1)
        # Any cell's lines look like rows here, so only a few that dwarf a table of short rows count.
        are_few = len(self.suspects) <= _FEW and _FEW * len(self.suspects) < self._one_line
        is_most = sum(self.suspects.values()) > self._one_line + self._several_lines
        return self._first_above(0) if are_few and is_most else None

    def possible_stray(self) -> int | None:
        """Return the line of a suspect, unless quotes are so common that a stray one would soon have met another."""
        is_usual = self.width == 1 and len(self.suspects) > max(_FEW, self._one_line)
        return None if is_usual else self._first_above(self._several_lines // _CELLS_PER_HIDDEN_ROW)

    def _first_above(self, most_rows: int) -> int | None:
        return next((number for number, rows in self.suspects.items() if rows > most_rows), None)

    def _hidden_rows(self, text: str) -> int:
        """Return how many of a record's later lines would be rows without its quotes, if that is most of them."""
        first, *later = [line for line in text.split("\n") if line.strip()] or [""]
        # Only a writer that quotes would have doubled a quote within a cell. Alone, that is an empty cell.
        if any('"' in piece and piece != '"' for line in (first, *later) for piece in line.split(self.delimiter)):
            return 0
        unindented = (line for line in later if not (line.startswith("  ") or line.rfind("\t") == 0))  # unlike code
        rows = sum(self._cells(line) in self._widths for line in unindented)
        opens_as_a_row = self._cells(first) >= min(self._widths, default=self.width)
        return rows if opens_as_a_row and 2 * rows >= len(later) else 0

    def _cells(self, line: str) -> int:
        """Count a line's cells. A comma before a space or at the line's end is likelier to be punctuation."""
        punctuation = 0 if self.is_spaced or self.delimiter == "\t" else f"{line} ".count(f"{self.delimiter} ")
        return 1 + line.count(self.delimiter) - punctuation
