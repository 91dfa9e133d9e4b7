"""Tune Python's garbage collector for a process that imports large libraries."""

import atexit
import gc


def collect_rarely() -> None:
    """Spare this process most walks over the libraries' objects, which live as long as it does.

    Those walks take a quarter of the time of importing torch, and a second more at exit.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
