"""Which stored artifacts each run needs, so that `winnow gc` can tell what none does."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

from winnow.config import MACHINE_KEYS
from winnow.pipeline.artifacts import Artifacts
from winnow.storage import fingerprint, read_record, write_record

_STORES = (
    *("tokens", "heldout", "statistics", "plans", "refits", "checkpoints", "fidelity", "answers", "grades"),
    *("lm-eval", "fetched", "shards", "progress"),
)
_FINGERPRINT = re.compile(r"-([0-9a-f]{12})(?=$|[.@])")


def record_needs(artifacts: Artifacts) -> None:
    """A run with the same settings takes the place of one whose data or model has since changed."""
    results = artifacts.results
    adopt_unrecorded(results)
    keys = sorted({_key(path) for path in artifacts.everything()})
    name = fingerprint(artifacts.settings.model_dump(exclude=MACHINE_KEYS))
    write_record(results / "runs" / f"{name}.needs.json", {"started": time.time(), "keys": keys})


def adopt_unrecorded(results: Path) -> None:
    """What a release without these records stored counts as one run, the oldest."""
    if not any(results.glob("runs/*.needs.json")) and (keys := sorted(set(map(_key, _stored(results))))):
        write_record(results / "runs" / "earlier.needs.json", {"started": 0, "keys": keys})


def unneeded(results: Path, keep: int | None) -> tuple[list[Path], list[Path]]:
    """The artifacts and leftovers that the latest `keep` runs don't need, and the records of the other runs."""
    records = {path: read_record(path) for path in results.glob("runs/*.needs.json")}
    latest_first = sorted(records, key=lambda path: -records[path]["started"])
    kept = latest_first[:keep]
    needed = {key for path in kept for key in records[path]["keys"]}
    garbage = [
        path for path in _stored(results) if _key(path) not in needed or (path.suffix == ".partial" and path.is_file())
    ]
    return sorted([*garbage, *results.glob("scratch/*"), *results.glob("damaged/*")]), latest_first[len(kept) :]


def _stored(results: Path) -> Iterator[Path]:
    """A file of the user's own has no fingerprint, and is left alone."""
    return (path for store in _STORES for path in results.glob(f"{store}/*") if _key(path))


def _key(path: Path) -> str:
    """Its fingerprint, which its draft, its shards and its saved progress share."""
    return (_FINGERPRINT.findall(path.name) or [""])[-1]
