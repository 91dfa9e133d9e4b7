"""The dataset spec: `name[subset](split):N,...`."""

import re
from dataclasses import dataclass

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
        """The source without its count."""
        return self.name + (f"[{self.subset}]" if self.subset else "") + (f"({self.split})" if self.split else "")

    def __str__(self) -> str:
        return f"{self.label}:{self.count}"


def parse_spec(spec: str) -> list[SourceSpec]:
    """Raises ValueError, naming the entry at fault."""
    sources = [_parse_entry(entry.strip(), place) for place, entry in enumerate(spec.split(","), 1)]
    labels = [source.label for source in sources]
    for label in labels:
        if labels.count(label) > 1:
            raise ValueError(f"'{label}' is named twice. Name it once, with the sum of the counts")
    return sources


def _parse_entry(entry: str, place: int) -> SourceSpec:
    def refuse(fault: str) -> ValueError:
        return ValueError(f"source {place}, '{entry}', {fault}. {GRAMMAR}")

    if not re.search(r":\s*[0-9]{1,9}$", entry):
        raise refuse("does not end in a count such as :128")
    if not entry.rpartition(":")[0].strip():
        raise refuse("has no name")
    match = _ENTRY.fullmatch(entry)
    if match is None or re.search(r"[\[\]()]", _PAIR.sub("", match["name"])):
        raise refuse("has a bracket that is empty, unclosed or out of order")
    if int(match["count"]) == 0:
        raise refuse("asks for no sequences")
    return SourceSpec(match["name"], match["subset"], match["split"], int(match["count"]))
