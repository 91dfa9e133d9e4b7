"""Keep a server's log, without the secrets of its command. vLLM, for one, prints its arguments."""

import os
import select
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

from winnow.evaluate.inference.server_secrets import masked


class ServerLog:
    """Writes what a server prints into `pipe` to the file, a whole line at a time."""

    def __init__(self, path: Path, command: str) -> None:
        self.path, self._command = path, command

    def __enter__(self) -> Self:
        self._file, self._lock, self._unfinished = self.path.open("wb", buffering=0), threading.Lock(), b""
        self._reader, self.pipe = os.pipe()
        os.set_blocking(self._reader, False)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        os.close(self.pipe)
        self._thread.join()
        try:
            self._copy(is_last=True)
        finally:
            os.close(self._reader)
            self._file.close()

    def lines(self) -> list[str]:
        """Return all that the server has printed."""
        self._copy(is_last=True)
        return self.path.read_text(encoding="utf-8", errors="replace").splitlines()

    def _follow(self) -> None:
        while not self._ended.is_set():
            select.select([self._reader], [], [], 0.2)
            self._copy(is_last=False)

    def _copy(self, is_last: bool) -> None:
        with self._lock:
            with suppress(BlockingIOError):
                while chunk := os.read(self._reader, 2**16):
                    self._unfinished += chunk
            end = len(self._unfinished) if is_last else max(map(self._unfinished.rfind, (b"\n", b"\r"))) + 1
            text, self._unfinished = os.fsdecode(self._unfinished[:end]), self._unfinished[end:]
            if text:
                self._file.write(os.fsencode(masked(text, self._command)))
