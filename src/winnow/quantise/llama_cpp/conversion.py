"""Get a checkpoint's tensors from llama.cpp's converter as they are needed, so that no 16-bit file is on disk."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf

from winnow.quantise.llama_cpp.convert import conversion_command, conversion_failure
from winnow.quantise.llama_cpp.converter_script import READY
from winnow.quantise.llama_cpp.files import open_gguf
from winnow.quantise.llama_cpp.tools import read_output, started_tool


class Conversion:
    """A conversion is a GGUF file with all its metadata, and with holes for the tensors that are not in use."""

    def __init__(self, path: Path, converter: subprocess.Popen[str], failure: str) -> None:
        read_output(converter, failure, READY)
        self.path, self.reader = path, open_gguf(path)
        self._converter, self._failure, self._held = converter, failure, set[str]()
        self._tensors = {tensor.name: tensor for tensor in self.reader.tensors}

    def tensor(self, name: str) -> gguf.ReaderTensor:
        """Return a tensor with its values. After `release`, it can't be had again."""
        if name not in self._held:
            assert self._converter.stdin
            with suppress(BrokenPipeError):  # the converter has ended, and its last lines say why
                os.write(self._converter.stdin.fileno(), f"{name}\n".encode())
            read_output(self._converter, self._failure, READY)
            self._held.add(name)
        return self._tensors[name]

    def release(self) -> None:
        """Give back the disk space of the tensors so far."""
        for size in (self.reader.data_offset, len(self.reader.data)):
            os.truncate(self.path, size)
        self._held.clear()


@contextmanager
def converting(
    checkpoint: Path, path: Path, name: str, gguf_converter: str | Path | None, trust_remote_code: bool = False
) -> Iterator[Conversion]:
    """Yield a conversion at `path`, which is deleted when the block ends. `name` becomes `general.name`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            conversion_command("serve", checkpoint, path, name, gguf_converter, trust_remote_code) as words,
            started_tool(words, stdin=subprocess.PIPE) as converter,
        ):
            yield Conversion(path, converter, conversion_failure(checkpoint))
    finally:
        path.unlink(missing_ok=True)
