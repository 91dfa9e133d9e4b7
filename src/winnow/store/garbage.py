"""Which stored artifacts each run needs, so that `winnow gc` can tell what none does."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

from winnow.config import MACHINE_KEYS
from winnow.pipeline.artifacts import Artifacts
from winnow.pipeline.keys import PATHS
from winnow.storage import fingerprint, read_record, write_record

_STORES = {path.partition("/")[0] for path in PATHS.values()} - {"layouts", "runs"} | {"progress", "scratch"}
# An artifact, its draft, its shards and its saved progress share a fingerprint.
_NAME = re.compile(
    r"(?P<stem>.*)-(?P<fingerprint>[0-9a-f]{12})(@\d+of\d+)?"
    r"(\.(companions|weights|compared|lm-eval|rows))?(\.(json|jsonl|safetensors|done))?(\.\d+\.partial)?"
)
_RATIO_AT_END = re.compile(r".*-0\.\d+")


def record_needs(artifacts: Artifacts) -> None:
    """A run with the same settings takes the place of one whose data or model has since changed."""
    results, run = artifacts.results, artifacts.run
    adopt_unrecorded(results)
    grades = artifacts.paths("grades", [own.grades for own in artifacts.evaluations])  # even if this host can't grade
    models = [Path(own.name).expanduser().resolve() for own in (run.model, *run.compared.values())]
    keys = sorted({_key(path) for path in (*artifacts.everything(), *grades, *models)} - {""})
    record = {"started": time.time(), "keys": keys, "checkpoints": [own.checkpoint for own in artifacts.variants]}
    write_record(results / "runs" / f"{fingerprint(run.settings.model_dump(exclude=MACHINE_KEYS))}.needs.json", record)


def adopt_unrecorded(results: Path) -> None:
    """What a release without these records stored counts as one run, the oldest."""
    if not any(results.glob("runs/*.needs.json")) and (keys := sorted(set(map(_key, _stored(results))))):
        write_record(results / "runs" / "earlier.needs.json", {"started": 0, "keys": keys})


def unneeded(results: Path, keep: int | None) -> tuple[list[Path], list[Path]]:
    """The artifacts and leftovers that no kept run needs, and the records of the other runs.

    Only a run whose checkpoints are written counts towards `keep`, so that a false start displaces nothing.
    """
    records = {path: read_record(path) for path in results.glob("runs/*.needs.json")}
    counted = sorted(
        record["started"]
        for record in records.values()
        if all(any(results.glob(f"checkpoints/{key}/*")) for key in record.get("checkpoints", []))
    )
    since = counted[-keep] if keep and keep <= len(counted) else 0
    dropped = [path for path, record in records.items() if record["started"] < since]
    needed = {key for path, record in records.items() if path not in dropped for key in record["keys"]}

    def is_garbage(path: Path) -> bool:
        return _key(path) not in needed or path.suffix == ".partial" or path.parent.name == "scratch"

    return sorted(filter(is_garbage, _stored(results))), dropped


def _stored(results: Path) -> Iterator[Path]:
    return (path for store in _STORES for path in results.glob(f"{store}/*") if _key(path))


def _key(path: Path) -> str:
    """Its fingerprint. It is empty for a name that Winnow would not give, such as that of a user's copy."""
    name = _NAME.fullmatch(path.name)
    is_ours = name and (path.parent.name != "checkpoints" or _RATIO_AT_END.fullmatch(name["stem"]))
    return name["fingerprint"] if name and is_ours else ""
