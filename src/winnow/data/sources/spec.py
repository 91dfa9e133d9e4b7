"""Parse the dataset spec, `name[subset](split):N,...`, and define the source that a run resolves each entry to."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from winnow.data.sources.general_text import ADDED

GRAMMAR = "Write name[subset](split):N, where [subset] and (split) are optional, and put commas between sources"

# Brackets may stand inside a name, as in `data (1).jsonl`, but not at its end.
_ENTRY = re.compile(
    r"(?P<name>.*?[^\s\[\]()])(?:\[(?P<subset>[^\[\]]+)\])?(?:\((?P<split>[^()]+)\))?\s*:\s*(?P<count>[0-9]{1,9})"
)
_PAIR = re.compile(r"\[[^\[\]]+\]|\([^()]+\)")


@dataclass(frozen=True)
class SourceSpec:
    name: str
    subset: str | None
    split: str | None
    count: int

    @property
    def label(self) -> str:
        """Return the source without its count."""
        return self.name + (f"[{self.subset}]" if self.subset else "") + (f"({self.split})" if self.split else "")

    @property
    def repository(self) -> str:
        """Return a Hub source's name without any @revision."""
        return self.name.partition("@")[0]

    @property
    def revision(self) -> str | None:
        return self.name.partition("@")[2] or None

    def __str__(self) -> str:
        return f"{self.label}:{self.count}"


def parse_spec(spec: str) -> list[SourceSpec]:
    """Return the spec's sources. A ValueError names the entry at fault and where it starts."""
    sources: list[SourceSpec] = []
    start = 1
    for number, entry in enumerate(spec.split(","), 1):
        if fault := _fault(entry.strip(), sources):
            raise ValueError(f"source {number}, '{entry.strip()}', at character {start}, {fault}")
        sources.append(_parse_entry(entry.strip()))
        start += len(entry) + 1
    return sources


def _parse_entry(entry: str) -> SourceSpec:
    match = _ENTRY.fullmatch(entry)
    assert match
    return SourceSpec(match["name"], match["subset"], match["split"], int(match["count"]))


def _fault(entry: str, before: list[SourceSpec]) -> str | None:
    if not re.search(r":\s*[0-9]{1,9}$", entry):
        return f"does not end in a count such as :128. {GRAMMAR}"
    if not entry.rpartition(":")[0].strip():
        return f"has no name. {GRAMMAR}"
    if "\n" in entry:
        return f"runs over a line break. {GRAMMAR}"
    match = _ENTRY.fullmatch(entry)
    if match is None or re.search(r"[\[\]()]", _PAIR.sub("", match["name"])):
        return f"has a bracket that is empty, unclosed or out of order. {GRAMMAR}"
    if int(match["count"]) == 0:
        return "asks for no sequences. Raise its count"
    if _parse_entry(entry).label in (source.label for source in before):
        return "is named twice. Name it once, with the sum of the counts"
    return None


class Source(BaseModel, frozen=True):
    """One entry of `dataset`, `heldout` or `off_calibration`, or the general text that is added to the first."""

    spec: SourceSpec
    kind: Literal["stdlib", "general", "generated", "local", "hub"]
    content: str  # a digest of the files, rows or requests, the Hub commit or the Python version
    first_label: str  # what the results folder first knew these rows as, so that renaming a file redoes nothing
    files: list[Path] = []
    sha256: list[str] = []  # of each file
    left_out: list[str] = []  # warnings that name a folder's other files
    columns: dict[str, str] = {}  # a part of a row -> its column
    columns_optional: bool = False  # they were named for whichever sources have them
    decontaminate: dict[str, str] = {}  # benchmark -> its task file's name
    max_download_gb: float = 0  # for a Hub source; an earlier run's, where that gives the same rows

    def __hash__(self) -> int:
        return hash((self.spec, self.content))

    @property
    def identity(self) -> list[object]:
        return [self.first_label, self.content, self.spec.count, self.columns, self.decontaminate, self.max_download_gb]

    @property
    def is_added(self) -> bool:
        return self.kind == "general" and self.spec.name == ADDED

    @property
    def short_name(self) -> str:
        return Path(self.first_label).stem if self.kind == "local" else self.first_label
