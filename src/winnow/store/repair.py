"""Before a run is planned, make the results folder tell the truth about what is finished."""

import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from winnow import hub
from winnow.pipeline.artifacts import Artifacts
from winnow.store import checksums

_TABLES = ("summary.csv", "summary.md", "runs.csv", "answers.csv", "report.html")


def wait_for_orphans(results: Path) -> None:
    """A job can outlive a run that was killed, and what it finishes need not be done again."""
    for path in sorted(results.glob("logs/*/*.lock")):
        try:
            FileLock(path, timeout=0).acquire().lock.release()
        except Timeout:
            print(f"Notice: waiting for a job of an earlier run. See {path.with_suffix('.log')}.", file=sys.stderr)
            FileLock(path).acquire(poll_interval=0.5).lock.release()


def damaged(artifacts: Artifacts) -> Iterator[tuple[Path, str]]:
    for path in artifacts.everything():
        if not (path.is_file() or any(path.glob("*.json"))):  # Snakemake makes a folder before its job
            checksums.checksum_path(artifacts.results, path).unlink(missing_ok=True)
        elif fault := checksums.damage(artifacts.results, path):
            yield path, fault


def set_aside_damage(artifacts: Artifacts) -> None:
    """Moved and not deleted, since the change may be the user's own."""
    for path, fault in damaged(artifacts):
        aside = artifacts.results / "damaged" / f"{time.time_ns()}-{path.name}"
        aside.parent.mkdir(exist_ok=True)
        shutil.move(path, aside)
        checksums.checksum_path(artifacts.results, path).unlink(missing_ok=True)
        remedy = f"It is now {aside}, and is made again when a run needs it"
        print(f"Notice: {path} is damaged: {fault}. {remedy}.", file=sys.stderr)


def forget_what_is_gone(artifacts: Artifacts) -> None:
    """Some outputs stand for files that Snakemake can't see. Each must go when those have."""
    stale = []
    if not all((artifacts.results / name).exists() for name in ("data.csv", "data.md")):
        stale.append(artifacts.path("described", artifacts.described))
    for source in artifacts.sampled.values():
        if source.kind == "hub" and not any(artifacts.fetched_lines(source, own).exists() for own in (True, False)):
            stale += artifacts.fetched_rows(source)
    if not all(path.exists() for path in artifacts.paths("statistics", artifacts.statistics.values())):
        stale.append(artifacts.path("manifest", artifacts.manifest))
    for harness in artifacts.harnesses:
        if not all(path.exists() for path in artifacts.paths("harness", harness.scores.values())):
            stale += [artifacts.path("harnessed", harness.key), artifacts.path("harness_data", artifacts.harness_data)]
    for evaluation in artifacts.evaluations:  # new answers may differ from those that were graded
        if not artifacts.path("answers", evaluation.answers).exists():
            stale.append(artifacts.path("grades", evaluation.grades))
    tables = [artifacts.results / name for name in _TABLES]
    if any(path in stale or not path.exists() for path in tables + artifacts.report_inputs()):
        stale.append(artifacts.path("report", artifacts.report))
    for subject in artifacts.subjects:
        model, fetched = subject.model, artifacts.path(*subject.source)
        if model.commit and not subject.variant and fetched.exists() and not hub.is_fetched(model.name, model.commit):
            stale += [fetched, artifacts.path("companions", subject.source[1])]
    for path in stale:
        path.unlink(missing_ok=True)
        checksums.checksum_path(artifacts.results, path).unlink(missing_ok=True)
