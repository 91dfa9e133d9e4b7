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
from winnow.pipeline.artifacts import Artifacts
from winnow.pipeline.job import failures_folder
from winnow.pipeline.resolve import resolve
from winnow.pipeline.run import Run, Source

Input = Path | list[Path] | Callable[[str], Path | list[Path]]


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
    model = artifacts.run.model
    tables = [artifacts.results / name for name in ("summary.csv", "summary.md")]
    data_tables = [artifacts.results / name for name in ("data.csv", "data.md")]
    stale = []
    if not all(path.exists() for path in data_tables):
        stale.append(artifacts.path("described", artifacts.described))
    for source in artifacts.sampled.values():
        if source.kind == "hub" and not any(artifacts.fetched_lines(source, own).exists() for own in (True, False)):
            stale += fetched_rows(artifacts, source)
    if not all(path.exists() for path in tables + data_tables + artifacts.report_inputs()):
        stale.append(artifacts.path("report", artifacts.report))
    if not all(path.exists() for path in artifacts.paths("statistics", artifacts.statistics.values())):
        stale.append(artifacts.path("manifest", artifacts.manifest))
    if (
        model.commit
        and artifacts.path("weights", artifacts.model).exists()
        and not hub.is_fetched(model.name, model.commit)
    ):
        stale += [artifacts.path(kind, artifacts.model) for kind in ("companions", "weights")]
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


def evaluated_model(artifacts: Artifacts, key: str) -> Path:
    variant = artifacts.evaluation(key).variant
    return artifacts.path("checkpoint", variant.checkpoint) if variant else artifacts.path("weights", artifacts.model)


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
    from winnow.report.summary import write_summary  # pandas is slow to import

    if any(artifacts.path("checkpoint", variant.checkpoint).exists() for variant in artifacts.variants):
        write_summary(artifacts)
        _print_table(artifacts)
    causes = [path.read_text(encoding="utf-8") for path in sorted(failures_folder(artifacts).glob("*"))]
    _stop("\n".join(causes) or "The run stopped early. Run the same command to go on from here.")


def _print_table(artifacts: Artifacts) -> None:
    print("\n" + (artifacts.results / "summary.md").read_text(encoding="utf-8"))
    for variant in artifacts.variants:
        if (record := artifacts.path("checkpoint", variant.checkpoint)).exists():
            print(f"Checkpoint: {record.parent}", flush=True)


def _stop(message: str) -> NoReturn:
    print(f"\nError: {message}", file=sys.stderr, flush=True)
    sys.exit(1)
