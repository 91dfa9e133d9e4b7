"""Show progress bars and messages to the user, also while a job's standard error goes to its log."""

import os
import sys
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

_terminal: TextIO | None = None


def send_stderr_to(log: Path) -> None:
    """Append all that libraries and child processes write to standard error to `log`, until this process ends."""
    global _terminal
    sys.stderr.flush()
    _terminal = os.fdopen(os.dup(2), "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace")
    with log.open("ab") as file:
        os.dup2(file.fileno(), 2)


def terminal() -> TextIO:
    """Return the stream that the user sees."""
    return _terminal or sys.stderr


def tell(message: str) -> None:
    """Show a line, in the place of any progress bar."""
    erase = "\r\x1b[K" if terminal().isatty() else ""
    print(erase + message, file=terminal(), flush=True)


def progress(description: str | None, total: float) -> tqdm:
    """Return a bar with the time left. It disappears when it is closed, and quick work never shows it.

    Work that is a part of another bar's has no description, and gets none.
    """
    seconds = 1 if terminal().isatty() else 30  # a redirected bar is a line per update
    return tqdm(
        desc=description,
        disable=description is None,
        total=total,
        file=terminal(),
        leave=False,
        delay=seconds,
        mininterval=seconds,
        maxinterval=30,
        smoothing=0.1,
        bar_format="{desc}: {percentage:3.0f}%|{bar:20}| {elapsed} done, {remaining} left",
    )
