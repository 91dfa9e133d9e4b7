"""Find a local source's files from its name."""

import glob
import re
from pathlib import Path

from winnow.errors import WinnowError

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".txt", ".text"), "text"),
    ".parquet": "parquet",
}
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)\.|~\$", re.IGNORECASE)
_KNOWN = f"Data files end in {', '.join(_FORMATS)}, and all but Parquet may add .gz"


def data_format(path: Path) -> str | None:
    plain = path.with_suffix("") if path.suffix.lower() == ".gz" else path
    kind = _FORMATS.get(plain.suffix.lower())
    return None if kind == "parquet" and plain != path else kind


def is_local(name: str) -> bool:
    """Return whether the name is meant as a path and not as a Hub id, even if there is no such path."""
    path = Path(name).expanduser()
    return path.exists() or looks_like_path(name) or bool(re.search(r"[*?\[]", name) or data_format(path))


def looks_like_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.partition("@")[0].count("/") > 1


def data_files(name: str) -> list[Path]:
    """Return the named file, or the data files in a folder or that match a pattern, sorted by name."""
    path = Path(name).expanduser()
    if path.is_file():
        if data_format(path) is None:
            raise WinnowError(f"{path} is of no known format. {_KNOWN}.")
        return [path]
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    matches = [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207 (skips hidden files)
    if not matches:
        raise WinnowError(f"no such file, {path.absolute()}. Check the path.")
    files = sorted(file for file in matches if file.is_file() and data_format(file) and not _NOT_DATA.match(file.name))
    if not files:
        raise WinnowError(f"{path} has no data files. {_KNOWN}.")
    return files
