"""Define a source as a run knows it: where its rows are, and a digest of them."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from winnow.data.sources.spec import SourceSpec


class Source(BaseModel, frozen=True):
    """One entry of `dataset`, `heldout` or `off_calibration`."""

    spec: SourceSpec
    kind: Literal["stdlib", "generated", "local", "hub"]
    content: str  # a digest of the files or requests, the Hub commit or the Python version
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
    def short_name(self) -> str:
        return Path(self.first_label).stem if self.kind == "local" else self.first_label
