"""The Snakefile's side of a run: its start, the inputs of its rules, and its end."""

import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from winnow.config import load_settings
from winnow.errors import WinnowError
from winnow.pipeline.artifacts import Artifacts
from winnow.pipeline.job import failures_folder
from winnow.pipeline.resolve import resolve
from winnow.pipeline.run import Run, Source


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
    if not all((artifacts.results / name).exists() for name in ("summary.csv", "summary.md")):
        artifacts.path("report", artifacts.report).unlink(missing_ok=True)
    # Snakemake can't see the store behind a manifest, so one that names a lost file must go.
    statistics = [artifacts.path("statistics", key) for key in artifacts.statistics.values()]
    unplanned = any(not artifacts.path("plan", variant.plan).exists() for variant in artifacts.variants)
    if unplanned and not all(path.exists() for path in statistics):
        artifacts.path("manifest", artifacts.manifest).unlink(missing_ok=True)
    return artifacts


def fetched_rows(artifacts: Artifacts, source: Source) -> list[Path]:
    return [artifacts.path("rows", artifacts.rows_key(source))] if source.kind == "hub" else []


def samples(artifacts: Artifacts) -> list[Path]:
    heldout = [artifacts.path("heldout", key) for key in artifacts.heldout if artifacts.settings.fidelity]
    return [artifacts.path("tokens", key) for key in artifacts.tokens] + heldout


def after_sampling(artifacts: Artifacts, kind: str) -> Callable[[Any], list[Path]]:
    """Inputs that only order a job: bad data should be refused before a download or an evaluation starts.

    A job that is done has none, or a new source would make Snakemake do it again.
    """
    return lambda wildcards: [] if artifacts.path(kind, wildcards.key).exists() else samples(artifacts)


def plan_and_refit(artifacts: Artifacts, key: str) -> list[Path]:
    variant = artifacts.variant(key)
    return [artifacts.path("plan", variant.plan), *([artifacts.path("refit", variant.refit)] if variant.refit else [])]


def evaluated_model(artifacts: Artifacts, key: str) -> Path:
    variant = artifacts.evaluation(key).variant
    return artifacts.path("checkpoint", variant.checkpoint) if variant else artifacts.path("weights", artifacts.model)


def forget_failures(artifacts: Artifacts) -> None:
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
