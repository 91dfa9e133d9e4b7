"""Write rows as CSV and Markdown, in which users' text stays text."""

from pathlib import Path
from typing import Any

import pandas as pd
from tabulate import tabulate

from winnow.report.markup import markdown_text
from winnow.store.files import write_text

Row = dict[str, Any]


def write_csv(path: Path, rows: list[Row], columns: list[str] | None = None) -> None:
    def inert(cell: Any) -> Any:
        """Quote text that a spreadsheet would run as a formula."""
        if not isinstance(cell, str):
            return cell
        cell = cell.replace("\r", "\n")  # a carriage return would go unquoted, and so begin a row
        return f"'{cell}" if cell.startswith(tuple("=+-@\t\n")) else cell

    names = columns or list(dict.fromkeys(name for row in rows for name in row))
    cells = [[inert(row.get(name)) for name in names] for row in rows]
    write_text(path, pd.DataFrame(cells, columns=list(map(inert, names)), dtype=object).to_csv(index=False))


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
