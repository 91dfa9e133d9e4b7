"""Give each Snakemake rule its inputs, output, log and resources, from the description of its stage."""

import asyncio
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from snakemake.io import ancient

from winnow.errors import WinnowError
from winnow.progress import tell
from winnow.run.pipeline import Pipeline
from winnow.run.workflow.slurm import fail_preempted_jobs, gpu_type_resources
from winnow.stages.base.catalog import artifact_kinds
from winnow.stages.base.resources import Resources
from winnow.stages.base.stage import Stage

_BASE_BYTES, _BASE_MINUTES = 3e9, 15  # Python with torch, and its start from a shared file system


@dataclass(frozen=True)
class StageRule:
    """The values of one stage's rule. Most are functions, since Snakemake knows its executor only after parsing."""

    pipeline: Pipeline
    workflow: Any  # Snakemake's
    name: str

    @property
    def output(self) -> str:
        return str(self.pipeline.results / artifact_kinds()[self.name].output)

    @property
    def log(self) -> str:
        return str(self.pipeline.results / "logs" / self.name / "{key}.log")

    @property
    def all_outputs(self) -> list[Path]:
        """The outputs of all the run's jobs of this stage, for a target rule."""
        return [job.path for job in self.pipeline.jobs(self.name)]

    @property
    def wanted_outputs(self) -> list[Path]:
        """Those of `all_outputs` that are more than a step on the way to others."""
        return [job.path for job in self.pipeline.wanted if job.name == self.name]

    @property
    def key_pattern(self) -> str:
        """A wildcard constraint that matches only this stage's keys, for stages that share an output pattern."""
        return "|".join(re.escape(job.key) for job in self.pipeline.jobs(self.name)) or "(?!)"

    @property
    def environment(self) -> Callable[[Any], str]:
        """The conda environment, for a stage that runs llama.cpp for some models."""
        return lambda wildcards: f"../envs/{'llama-cpp' if self._job(wildcards).needs_llama_cpp else 'tools'}.yaml"

    def input(self, name: str) -> Any:
        """Return an input function for the stage's prerequisites of that name.

        They are `ancient`, since a changed input has another path. A finished job needs nothing that is missing:
        otherwise Snakemake would redo it whenever an input is made again, such as a checkpoint that was deleted.
        """

        def paths(wildcards: Any) -> list[Path]:
            # Here, since Snakemake runs no handlers of a workflow that is used as a module.
            _check_triggers(self.workflow)
            if self.workflow.is_main_process and is_on_cluster(self.workflow):
                fail_preempted_jobs()
            self.workflow.dag.forcefiles.update(map(str, self.pipeline.host.outdated))  # a dry run leaves them in place
            job = self._job(wildcards)
            return [item.path for item in job.prerequisites().get(name, ()) if item.exists() or not job.exists()]

        return ancient(paths)

    @property
    def threads(self) -> Callable[[Any], int]:
        def count(wildcards: Any) -> int:
            needs, devices = self._needs(wildcards), len(self.pipeline.run.devices.ids)
            if is_on_cluster(self.workflow) or needs.cores == 1:
                return needs.cores
            # Snakemake counts cores alone, so a job's share of them is its share of the devices.
            share = needs.gpus / devices if needs.gpus and devices else 1
            return max(1, int(self.workflow.cores * min(1, share)))

        return count

    @property
    def resources(self) -> dict[str, Callable[..., Any]]:
        """The scheduler's request. Each attempt gets more memory and time."""
        needs = self._needs
        return {
            "mem_mb": lambda wildcards, attempt: math.ceil((_BASE_BYTES + needs(wildcards).host_bytes) / 1e6 * attempt),
            "runtime": lambda wildcards, attempt: math.ceil((_BASE_MINUTES + needs(wildcards).minutes) * attempt),
            # Snakemake may cap `threads` at the submitting host's cores.
            "cpus_per_task": lambda wildcards: needs(wildcards).cores if is_on_cluster(self.workflow) else 0,
            "nodes": lambda wildcards: 1,  # or SLURM may spread a job's GPUs over several
            "gpu": lambda wildcards: needs(wildcards).gpus,
            "gpu_model": lambda wildcards: self._gpu_type(wildcards)["gpu_model"],
            "slurm_extra": lambda wildcards: self._gpu_type(wildcards)["slurm_extra"],
        }

    def _gpu_type(self, wildcards: Any) -> dict[str, str]:
        gpu_type, slurm_extra = (self._default(resource, wildcards) for resource in ("gpu_model", "slurm_extra"))
        return gpu_type_resources(gpu_type, self._needs(wildcards).gpus, slurm_extra)

    def _default(self, resource: str, wildcards: Any) -> str:
        """Return a resource's value in `default-resources`, which Snakemake keeps as an expression."""
        default = (self.workflow.resource_settings.default_resources or {}).get(resource)
        context = {"input": [], "attempt": 1, "threads": 1, "rulename": self.name, "async_run": asyncio.run}
        return str(default.evaluate(wildcards, **context).value or "") if default else ""

    def _needs(self, wildcards: Any) -> Resources:
        return self._job(wildcards).resources(self.pipeline.hardware(is_on_cluster(self.workflow)))

    def _job(self, wildcards: Any) -> Stage:
        path = self.output.format(key=wildcards.key)
        if (job := self.pipeline.job_for(path)) is None:
            raise WinnowError(f"{path} is not an output of this run. Use the settings that its name was made with.")
        return job


def stage_rules(pipeline: Pipeline, workflow: Any) -> dict[str, StageRule]:
    return {
        name: StageRule(pipeline, workflow, name) for name, kind in artifact_kinds().items() if issubclass(kind, Stage)
    }


def is_on_cluster(workflow: Any) -> bool:
    return workflow.non_local_exec or workflow.remote_exec


def target_jobs(pipeline: Pipeline, workflow: Any) -> list[Stage]:
    """Return the jobs whose outputs the command named, itself or through a target rule such as `write`."""
    paths = (path for job in workflow.dag.targetjobs for path in job.output or job.input)
    return [job for path in paths if (job := pipeline.job_for(path))]


def _check_triggers(workflow: Any) -> None:
    """Warn of rerun triggers other than file times. Snakemake tells them only after it has read the Snakefile."""
    others = sorted(trigger.item_to_choice() for trigger in workflow.rerun_triggers if trigger.name != "MTIME")
    if others and workflow.is_main_process:
        _warn_once(
            f"with --rerun-triggers {' '.join(others)}, Snakemake may redo Winnow's finished work and stop short of "
            "the target. Pass --rerun-triggers mtime."
        )


@cache
def _warn_once(message: str) -> None:
    tell(f"Warning: {message}")
