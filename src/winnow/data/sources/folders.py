"""Find a local source's files, and say which are left out."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path

from winnow.data.files.paths import KNOWN_FORMATS, data_format, is_pattern
from winnow.data.rows.values import some_of
from winnow.errors import WinnowError

_ABOUT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.[\w-]+)*\.(md|markdown|rst|te?xt|csv|tsv|json|jsonl)(\.gz)?|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)
_INSTALLED = ("__pycache__", "node_modules")
_HIDDEN = ("~$", "__MACOSX", ".")  # with Excel's lock files, and what a Mac adds to archives


def data_files(name: str, results: Path) -> tuple[list[Path], list[str]]:
    """Return the named file, or the sorted data files of a folder or pattern, and warnings that name the rest."""
    path = Path(name).expanduser()
    if path.is_file():
        if data_format(path) is None:
            raise WinnowError(f"{path} is of no known format. {KNOWN_FORMATS}.")
        return [path], []
    if path.is_dir() and (path.resolve() == results.resolve() or _is_results(path)):
        raise WinnowError(f"{path} is a results folder, whose tables are not data. Keep the data in another folder.")
    search = _Search(results)
    files = sorted(search.in_folder(path) if path.is_dir() else search.by_pattern(path))
    warnings = [
        f"Left out as {reason}: {some_of(map(str, sorted(paths)))}" for reason, paths in sorted(search.left_out.items())
    ]
    if files:
        return files, warnings
    if not (warnings or path.is_dir()):
        raise WinnowError(f"no such file, {path.absolute()}. Check the path.")
    raise WinnowError(". ".join([f"{path} has no data files", *warnings, f"{KNOWN_FORMATS}."]))


class _Search:
    def __init__(self, results: Path) -> None:
        self._results = results.resolve()
        self.left_out: dict[str, set[Path]] = defaultdict(set)  # by reason

    def in_folder(self, folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        above = (*above, folder.resolve())
        try:
            entries = list(folder.iterdir())
        except OSError as error:
            raise WinnowError(f"{folder} can't be read ({error.strerror}). Check its permissions.") from error
        for entry in entries:
            if entry.name.startswith(_HIDDEN):
                self.left_out["hidden"].add(entry)
            elif not entry.is_dir():
                yield from self._data([entry])
            elif entry.resolve() in above:
                self.left_out["a link to a folder above it"].add(entry)
            elif self._enters(entry):
                yield from self.in_folder(entry, above)

    def by_pattern(self, pattern: Path) -> Iterator[Path]:
        """Yield the matching files. A folder that the pattern spells out is entered, whatever it holds."""
        spelt_out = len(list(takewhile(lambda part: not is_pattern(part), pattern.parts)))
        enters = cache(self._enters)
        matches = [Path(match) for match in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207 (skips hidden files)
        reached = {folder for match in matches for folder in match.parents}
        for match in matches:
            if not all(enters(folder) for folder in match.parents[::-1] if len(folder.parts) > spelt_out):
                continue
            if not match.is_dir():
                yield from self._data([match])
            elif match not in reached and enters(match):
                self.left_out["a folder, whose files the pattern does not match"].add(match)

    def _enters(self, folder: Path) -> bool:
        if folder.resolve() == self._results or _is_results(folder):
            self.left_out["Winnow's results"].add(folder)
        elif folder.name in _INSTALLED or (folder / "pyvenv.cfg").exists():
            self.left_out["installed packages or a cache"].add(folder)
        else:
            return True
        return False

    def _data(self, files: Iterable[Path]) -> Iterator[Path]:
        for file in files:
            is_state = file.name == "state.json" and file.with_name("dataset_info.json").exists()  # of save_to_disk
            if file.name.startswith("~$"):
                self.left_out["hidden"].add(file)
            elif is_state or _ABOUT_DATA.fullmatch(file.name):
                self.left_out["a README, licence or description"].add(file)
            elif not file.is_file():
                self.left_out["a broken link or no regular file"].add(file)
            elif data_format(file) is None:
                self.left_out["of no known format"].add(file)
            else:
                yield file


def _is_results(folder: Path) -> bool:
    """Return whether Winnow wrote the folder, as a results folder or a checkpoint. Users may delete pins.json."""
    marks = sum((folder / name).exists() for name in ("pins.json", ".lock", "seals", "tokens", "summary.md"))
    return ((folder / "runs").is_dir() and marks > 0) or marks > 2 or (folder / "winnow.json").is_file()
