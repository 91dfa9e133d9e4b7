"""The Snakefile's side of a run: its start, the inputs of its rules, and its end."""

import atexit
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock, Timeout

from winnow.config import load_settings
from winnow.errors import WinnowError
from winnow.pipeline import hub
from winnow.pipeline.artifacts import Artifacts, Subject
from winnow.pipeline.job import failures_folder
from winnow.pipeline.resolve import resolve
from winnow.pipeline.run import Run, Source

Input = Path | list[Path] | Callable[[str], Path | list[Path]]

_TABLES = ("summary.csv", "summary.md", "runs.csv", "answers.csv", "report.html")


def start(config: Mapping[str, Any], is_main_process: bool) -> Artifacts:
    """Validate and resolve the config, or end the process with the reason."""
    try:
        settings = load_settings(config)
        if not is_main_process:
            return Artifacts(Run.load(settings))
        run = resolve(settings)
        run.save()
    except WinnowError as error:
        _stop(str(error))
    except OSError as error:
        _stop(f"{error.filename}: {error.strerror}. Check that path, and that `results` is a folder you can write to.")
    for notice in run.notices:
        print(f"Notice: {notice}", file=sys.stderr)
    artifacts = Artifacts(run)
    _forget_what_is_gone(artifacts)
    return artifacts


def _forget_what_is_gone(artifacts: Artifacts) -> None:
    """Some outputs stand for files that Snakemake can't see. Each must go when those have."""
    described, stale = artifacts.path("described", artifacts.described), []
    if not all((artifacts.results / name).exists() for name in ("data.csv", "data.md")):
        stale.append(described)
    for source in artifacts.sampled.values():
        if source.kind == "hub" and not any(artifacts.fetched_lines(source, own).exists() for own in (True, False)):
            stale += fetched_rows(artifacts, source)
    if not all(path.exists() for path in artifacts.paths("statistics", artifacts.statistics.values())):
        stale.append(artifacts.path("manifest", artifacts.manifest))
    for harness in artifacts.harnesses:
        if not all(path.exists() for path in artifacts.paths("harness", harness.scores.values())):
            stale += [artifacts.path("harnessed", harness.key), artifacts.path("harness_data", artifacts.harness_data)]
    tables = [artifacts.results / name for name in _TABLES]
    if any(path in stale or not path.exists() for path in tables + artifacts.report_inputs()):
        stale.append(artifacts.path("report", artifacts.report))
    for subject in artifacts.subjects:
        model, fetched = subject.model, artifacts.path(*subject.source)
        if model.commit and not subject.variant and fetched.exists() and not hub.is_fetched(model.name, model.commit):
            stale += [fetched, artifacts.path("companions", subject.source[1])]
    for path in stale:
        path.unlink(missing_ok=True)


def needs(artifacts: Artifacts, kind: str, *inputs: Input) -> Callable[[Any], list[Path]]:
    """The inputs of the rule that makes `kind`: paths, lists of them, or functions from its key to such a list.

    A finished job needs nothing that is missing. Otherwise Snakemake would do it again whenever an input is made:
    after a checkpoint was deleted to save space, say.
    """

    def paths(wildcards: Any) -> list[Path]:
        given = [item(wildcards.key) if callable(item) else item for item in inputs]
        flat = [path for item in given for path in (item if isinstance(item, list) else [item])]
        is_finished = artifacts.path(kind, wildcards.key).exists()
        return [path for path in flat if path.exists() or not is_finished]

    return paths


def fetched_rows(artifacts: Artifacts, source: Source) -> list[Path]:
    return [artifacts.path("rows", artifacts.rows_key(source))] if source.kind == "hub" else []


def weights_of(artifacts: Artifacts, subject: Subject) -> Path:
    return artifacts.path(*subject.source)


def claim_results(artifacts: Artifacts) -> None:
    """Lock the results folder. Unlike Snakemake's own lock, this one ends with the process, however that ends."""
    lock = FileLock(artifacts.results / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _stop(f"results={artifacts.results} is in use by another run. Wait for it, or choose another folder.")
    atexit.register(lock.release)
    shutil.rmtree(failures_folder(artifacts), ignore_errors=True)


def print_summary(artifacts: Artifacts) -> None:
    """Unless the run stopped at an earlier stage."""
    if artifacts.path("report", artifacts.report).exists():
        _print_table(artifacts)


def explain_failure(artifacts: Artifacts) -> NoReturn:
    """Leave a table of what did finish, and end with the causes."""
    from winnow.report.write import write_report  # pandas is slow to import

    if any(artifacts.path("checkpoint", variant.checkpoint).exists() for variant in artifacts.variants):
        write_report(artifacts, is_finished=False)
        _print_table(artifacts)
    causes = [path.read_text(encoding="utf-8") for path in sorted(failures_folder(artifacts).glob("*"))]
    _stop("\n".join(causes) or "The run stopped early. Run the same command to go on from here.")


def _print_table(artifacts: Artifacts) -> None:
    print("\n" + (artifacts.results / "summary.md").read_text(encoding="utf-8"))
    for variant in artifacts.variants:
        if (record := artifacts.path("checkpoint", variant.checkpoint)).exists():
            print(f"Checkpoint: {record.parent}")
    print(f"Report: {artifacts.results / 'report.html'}", flush=True)


def _stop(message: str) -> NoReturn:
    print(f"\nError: {message}", file=sys.stderr, flush=True)
    sys.exit(1)
