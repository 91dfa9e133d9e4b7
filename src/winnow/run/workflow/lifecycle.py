"""Start a run when the Snakefile is read, and end it with its results or the causes of its failure."""

import shutil
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

from winnow.engine.processes import mark_as_run
from winnow.errors import WinnowError
from winnow.evaluate.servers.secrets import masked, public_argument
from winnow.progress import tell
from winnow.quantise.formats import FORMATS
from winnow.run.config.configure import configure, only_inspects, only_looks
from winnow.run.config.settings import load_settings
from winnow.run.forecast import (
    disk_forecast,
    disk_warnings,
    models_table,
    needs_table,
    outlook,
    run_warnings,
)
from winnow.run.jobs.handover import hand_over, received
from winnow.run.jobs.process import failure_causes, failures_folder, running_folder
from winnow.run.pipeline import Pipeline
from winnow.run.repair import look_at_results, open_results
from winnow.run.resolve.resolver import resolve
from winnow.run.workflow.console import shorten_output
from winnow.run.workflow.ending import print_ending, print_report
from winnow.run.workflow.rules import is_on_cluster, target_jobs
from winnow.stages.base.stage import with_prerequisites
from winnow.store.files import discarding_writes
from winnow.store.garbage import record_needs
from winnow.store.locks import claim_results

INTERRUPTED = "Interrupted. Run the same command to go on."


def start(config: dict[str, Any], workflow: Any, config_files: Sequence[Path] = ()) -> Pipeline:
    """Read, validate and resolve the config, or end the process with the reason. `workflow` is Snakemake's."""
    try:
        configure(config, workflow, config_files)
        if not workflow.is_main_process:  # before Snakemake deletes the job's output, which a later run may have made
            return Pipeline(*received(config, if_latest=True))
        mark_as_run()
        settings = load_settings(config)
        if settings.has_budget:
            tell("Working out which models fit, from the original's config. The first time, this can take a minute.")
        elif any(FORMATS[name].container.programs for name in settings.format):
            tell("Checking the model against llama.cpp. The first time, this can take a minute.")
        with discarding_writes() if only_looks(workflow) else nullcontext():
            run = resolve(settings, reads_data=not only_inspects())
        _hide_secrets(workflow)
        pipeline = Pipeline(settings, run.model_copy(update={"command": _command()}))
        if only_looks(workflow):
            with discarding_writes():
                pipeline = look_at_results(pipeline)
        else:
            claim_results(pipeline.results)
            pipeline = open_results(pipeline)
        has_conda = any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method)
        for job in pipeline.pending_jobs():
            job.check_tools(has_conda)
        if not only_looks(workflow):
            workflow.register_envvars(hand_over(pipeline.run, config))
    except WinnowError as error:
        _stop(masked(str(error), str(config.get("server_command") or "")))
    except OSError as error:
        _stop(f"{error.filename}: {error.strerror}. Check that path, and that `results` is a folder you can write to.")
    except KeyboardInterrupt:
        _stop(INTERRUPTED, status=130)
    for notice in pipeline.run.notices:
        tell(f"Notice: {notice}")
    if workflow.output_settings.dryrun:
        _forecast(pipeline)
    shorten_output(pipeline, workflow)
    return pipeline


def on_start(pipeline: Pipeline, workflow: Any) -> None:
    """Say what the run will make and take, and warn of what will fail, before the first job starts."""
    for folder in (failures_folder, running_folder):
        shutil.rmtree(folder(pipeline.results), ignore_errors=True)
    requested = {artifact.path for artifact in with_prerequisites(target_jobs(pipeline, workflow))}
    jobs = [job for job in pipeline.pending_jobs() if job.path in requested]
    hardware = pipeline.hardware(is_on_cluster(workflow))
    if any(job in pipeline.checkpoints.values() for job in jobs):
        tell(outlook(pipeline.run, jobs, hardware))
    for warning in run_warnings(jobs, hardware) + disk_warnings(jobs, pipeline.results):
        tell(f"Warning: {warning}")


def on_success(pipeline: Pipeline, workflow: Any) -> None:
    targets = target_jobs(pipeline, workflow)
    if set(targets) >= set(pipeline.checkpoints.values()):  # as with `write`
        record_needs(pipeline.results, pipeline.report.needs, "written")
    print_ending(pipeline, targets)


def on_error(pipeline: Pipeline) -> NoReturn:
    """Leave a table of what did finish, and end with the causes."""
    if any(checkpoint.exists() for checkpoint in pipeline.checkpoints.values()):
        pipeline.report.write_tables(is_finished=False)
        print_report(pipeline)
    causes = failure_causes(pipeline.results)
    _stop("\n".join(causes) or "The run stopped early. Run the same command to go on from here.")


def _command() -> list[str]:
    """Return the command as it was typed. `winnow` has changed `sys.argv` by now."""
    program, *arguments = map(public_argument, sys.orig_argv[1:] or sys.argv)
    return ["python", program, *arguments] if program.startswith("-") else [Path(program).name, *arguments]


def _hide_secrets(workflow: Any) -> None:
    """Hide `server_command`'s values in the command line, which Snakemake logs and gives to a cluster's jobs."""
    sys.argv[:] = map(public_argument, sys.argv)
    workflow.config_settings.config_args = list(map(public_argument, workflow.config_settings.config_args))


def _forecast(pipeline: Pipeline) -> None:
    run, hardware, pending = pipeline.run, pipeline.hardware(), pipeline.pending_jobs()
    tell(
        f"{models_table(run)}\n\n{needs_table(pipeline.jobs(), hardware)}\n{disk_forecast(run, pending, pipeline.host)}"
    )
    for warning in run_warnings(pending, hardware):
        tell(f"Warning: {warning}")


def _stop(message: str, status: int = 1) -> NoReturn:
    tell(f"\nError: {message}")
    sys.exit(status)
