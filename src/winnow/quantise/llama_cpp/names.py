"""Find the parts of a split GGUF file by their names, as llama.cpp does."""

import re
from pathlib import Path

SPLIT_ENDING = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def split_files(path: Path) -> list[Path]:
    """Return every part, given any of them, or else the one file."""
    if not (split := SPLIT_ENDING.search(path.name)):
        return [path]
    stem = path.name[: split.start()]
    return [path.with_name(f"{stem}-{part:05}-of-{split[1]}.gguf") for part in range(1, max(1, int(split[1])) + 1)]
