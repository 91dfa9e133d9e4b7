"""Read the built-in general text: one set of rows to measure on, and another to add to a user's calibration data."""

import tomllib
from pathlib import Path
from typing import Any

NAME = "general-text"
ALL_ROWS = f"{NAME}:24"
ADDED = "added-text"  # which no spec can name

_ADDED_SHARE = 0.1  # of what `dataset` asks for
_ROW_TOKENS = 170  # about, with a chat template


def general_rows(name: str = NAME) -> list[dict[str, str]]:
    path = Path(__file__).with_name(name.replace("-", "_") + ".toml")
    entries: dict[str, Any] = tomllib.loads(path.read_text(encoding="utf-8"))
    rows = (entry if isinstance(entry, dict) else {"text": entry} for entry in entries.values())
    return [{column: " ".join(text.split()) for column, text in row.items()} for row in rows]


def added_row_count(sequences: int, seq_len: int, packing: bool) -> int:
    """Return how many rows to add to a calibration of that size. Without packing, its rows may be as short as these."""
    rows_per_sequence = max(1, seq_len / _ROW_TOKENS) if packing else 1
    return min(int(_ADDED_SHARE * sequences * rows_per_sequence), len(general_rows(ADDED)))
