"""The Snakefile's side of a run: its start, the inputs of its rules, and its end."""

import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from winnow.config import load_settings
from winnow.errors import WinnowError
from winnow.jobs.handover import hand_over, received
from winnow.pipeline.artifacts import Artifacts
from winnow.pipeline.disk import disk_forecast
from winnow.pipeline.job import failures_folder
from winnow.pipeline.subjects import Subject
from winnow.resolve.resolver import resolve
from winnow.store import repair
from winnow.store.garbage import record_needs
from winnow.store.locks import InUse, claim_results

Input = Path | list[Path] | Callable[[str], Path | list[Path]]


def start(config: Mapping[str, Any], workflow: Any) -> Artifacts:
    """Validate and resolve the config, or end the process with the reason. `workflow` is Snakemake's."""
    try:
        if not workflow.is_main_process:  # before Snakemake deletes the job's output, which a later run may have made
            return Artifacts(received(config, if_latest=True))
        artifacts = Artifacts(resolve(load_settings(config)))
        if workflow.output_settings.dryrun:
            _look(artifacts)
        else:
            _prepare(artifacts)
            workflow.register_envvars(hand_over(artifacts.run, config))
    except WinnowError as error:
        _stop(str(error))
    except OSError as error:
        _stop(f"{error.filename}: {error.strerror}. Check that path, and that `results` is a folder you can write to.")
    for notice in artifacts.run.notices:
        print(f"Notice: {notice}", file=sys.stderr)
    if workflow.output_settings.dryrun:
        print(disk_forecast(artifacts), file=sys.stderr)
    return artifacts


def _look(artifacts: Artifacts) -> None:
    """A dry run moves nothing aside, and may look at a folder that another run is using."""
    with suppress(InUse):
        claim_results(artifacts.results)
        for path, fault in repair.damaged(artifacts):
            print(f"Notice: {path} is damaged: {fault}. A run would set it aside, and make it again.", file=sys.stderr)
        repair.forget_what_is_gone(artifacts)


def _prepare(artifacts: Artifacts) -> None:
    claim_results(artifacts.results)
    repair.wait_for_orphans(artifacts.results)
    record_needs(artifacts)
    repair.set_aside_damage(artifacts)
    repair.forget_what_is_gone(artifacts)


def needs(artifacts: Artifacts, workflow: Any, kind: str, *inputs: Input) -> Callable[[Any], list[Path]]:
    """The inputs of the rule that makes `kind`: paths, lists of them, or functions from its key to such a list.

    A finished job needs nothing that is missing. Otherwise Snakemake would do it again whenever an input is made:
    after a checkpoint was deleted to save space, say.
    """

    def paths(wildcards: Any) -> list[Path]:
        _check_triggers(workflow)
        is_finished = artifacts.path(kind, wildcards.key).exists()
        return [path for path in _flat(inputs, wildcards.key) if path.exists() or not is_finished]

    return paths


def _check_triggers(workflow: Any) -> None:
    """Not in `start`, since Snakemake tells them only after it has read the Snakefile."""
    others = sorted(own.item_to_choice() for own in workflow.rerun_triggers if own.name != "MTIME")
    if others and workflow.is_main_process:
        _warn_once(
            f"with --rerun-triggers {' '.join(others)}, Snakemake may redo Winnow's finished work and stop short of "
            "the target. Pass --rerun-triggers mtime."
        )


@cache
def _warn_once(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def weights_of(artifacts: Artifacts, subject: Subject) -> Path:
    return artifacts.path(*subject.source)


def shards_or(artifacts: Artifacts, kind: str, *inputs: Input) -> Callable[[str], list[Path]]:
    """A stage's shards, if it has any to join, and else the inputs to do the work itself."""
    return lambda key: artifacts.shards(kind, key) or _flat(inputs, key)


def _flat(inputs: tuple[Input, ...], key: str) -> list[Path]:
    given = [item(key) if callable(item) else item for item in inputs]
    return [path for item in given for path in (item if isinstance(item, list) else [item])]


def begin(artifacts: Artifacts) -> None:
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
