"""Get a checkpoint's tensors from llama.cpp's converter as they are needed, so that no 16-bit file is on disk.

The converter in turn asks for each stored tensor that it reads, so the checkpoint need not be on disk either.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf

from winnow.model.checkpoint.weights import Weights
from winnow.model.tensors.files import as_bytes
from winnow.quantise.llama_cpp.convert import conversion_command, conversion_failure
from winnow.quantise.llama_cpp.converter_script import READY, WAITING
from winnow.quantise.llama_cpp.files import open_gguf
from winnow.quantise.llama_cpp.tools import read_output, started_tool


class Conversion:
    """A conversion is a GGUF file with all its metadata, and with holes for the tensors that are not in use."""

    def __init__(self, path: Path, converter: subprocess.Popen[str], weights: Weights) -> None:
        self._converter, self._weights, self._held = converter, weights, set[str]()
        self._send_weights()
        self.path, self.reader = path, open_gguf(path, "r+")  # since torch takes no memory that is read-only
        self._tensors = {tensor.name: tensor for tensor in self.reader.tensors}

    def tensor(self, name: str) -> gguf.ReaderTensor:
        """Return a tensor with its values. After `release`, it can't be had again."""
        if name not in self._held:
            self._send(memoryview(f"{name}\n".encode()))
            self._send_weights()
            self._held.add(name)
        return self._tensors[name]

    def release(self) -> None:
        """Give back the disk space of the tensors so far."""
        for size in (self.reader.data_offset, len(self.reader.data)):
            os.truncate(self.path, size)
        self._held.clear()

    def _send_weights(self) -> None:
        """Send the stored tensors that the converter asks for, until it is ready."""
        while (line := read_output(self._converter, conversion_failure(self._weights.folder), WAITING)) != READY:
            self._send(as_bytes(self._weights.stored(line.removeprefix(WAITING))))

    def _send(self, data: memoryview) -> None:
        assert self._converter.stdin
        with suppress(BrokenPipeError):  # the converter has ended, and its last lines say why
            while data:
                data = data[os.write(self._converter.stdin.fileno(), data) :]


@contextmanager
def converting(
    weights: Weights, companions: Path, path: Path, name: str, gguf_converter: str | Path | None
) -> Iterator[Conversion]:
    """Yield a conversion at `path`, which is deleted when the block ends. `name` becomes `general.name`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            conversion_command("serve", weights, companions, path, name, gguf_converter) as words,
            started_tool(words, stdin=subprocess.PIPE) as converter,
        ):
            yield Conversion(path, converter, weights)
    finally:
        path.unlink(missing_ok=True)
