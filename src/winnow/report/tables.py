"""Write rows and text as CSV and Markdown, in which users' text stays text."""

import csv
import math
import re
from pathlib import Path
from typing import Any

from tabulate import tabulate

from winnow.store.files import whole_file

Row = dict[str, Any]


def write_csv(path: Path, rows: list[Row], columns: list[str] | None = None) -> None:
    def inert(cell: Any) -> Any:
        """Quote text that a spreadsheet would run as a formula."""
        if not isinstance(cell, str):
            return None if isinstance(cell, float) and math.isnan(cell) else cell
        cell = cell.replace("\r", "\n")  # a carriage return would go unquoted, and so begin a row
        return f"'{cell}" if cell.startswith(tuple("=+-@\t\n")) else cell

    names = columns or list(dict.fromkeys(name for row in rows for name in row))
    with whole_file(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        lines = [names, *(map(row.get, names) for row in rows)]
        csv.writer(file, lineterminator="\n").writerows(map(inert, line) for line in lines)


def shown_columns(rows: list[Row]) -> dict[str, list[str]]:
    """Return the cells as text. Columns that are empty throughout are left out."""

    def shown(name: str, cell: Any) -> str:
        if isinstance(cell, float):
            return f"{cell:g}" if name == "ratio" else f"{cell:.3f}"
        return f"{cell:,}" if isinstance(cell, int) else cell or ""

    columns = {name: [shown(name, row[name]) for row in rows] for name in rows[0]}
    return {name: cells for name, cells in columns.items() if any(cells)}


def markdown_table(rows: list[Row]) -> str:
    columns = {markdown_text(name): list(map(markdown_text, cells)) for name, cells in shown_columns(rows).items()}
    return tabulate(columns, headers="keys", tablefmt="github", disable_numparse=True)


def markdown_text(text: str) -> str:
    """Escape Markdown's markup. An underscore within a word is no markup, and stays readable."""
    return re.sub(r"[\\<>|*&~\[\]]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
