"""Tell the user what a run will need before it starts: memory and disk per stage, and what won't fit."""

from collections import Counter
from dataclasses import replace

from tabulate import tabulate

from winnow.engine.memory import cache_bytes
from winnow.model import hub
from winnow.stages.pipeline.artifact import Artifact, Stage
from winnow.stages.pipeline.graph import Pipeline
from winnow.stages.pipeline.resources import Hardware, Resources
from winnow.store.files import free_bytes


def models_table(pipeline: Pipeline) -> str:
    """Return each model's predicted size, and what its key-value cache adds."""
    layout = pipeline.run.model.layout
    rows = [["original", layout.experts, gigabytes(layout.size_bytes)]]
    rows += [
        [variant.label, variant.experts, gigabytes(variant.predicted_bytes) if variant.predicted_bytes else "unknown"]
        for variant in pipeline.run.variants
    ]
    cache = f"The KV cache adds up to {gigabytes(1000 * cache_bytes(layout, 2))} GB per 1,000 tokens, in 16 bits."
    return f"{tabulate(rows, ['model', 'experts', 'weights GB'], disable_numparse=True, stralign='left')}\n{cache}"


def needs_table(pipeline: Pipeline, hardware: Hardware) -> str:
    """Return, per stage, the most memory that it takes at once and the disk space of all its jobs, in GB."""
    rows = []
    for name in dict.fromkeys(job.name for job in pipeline.jobs()):
        jobs = pipeline.jobs(name)
        needs = [_with_neighbours(job, hardware) for job in jobs]
        stored = sum(artifact.stored_bytes() for job in jobs for artifact in (job, *job.side_outputs()))
        sizes = [max(getattr(need, part) for need in needs) for part in ("device_bytes", "host_bytes", "scratch_bytes")]
        if stored or any(sizes):
            rows.append([name, max(need.gpus for need in needs), *map(gigabytes, [*sizes, stored])])
    headers = ["stage", "GPUs", "device GB", "host GB", "temporary disk GB", "stored GB"]
    return f"{_describe(hardware)}\n{tabulate(rows, headers, disable_numparse=True, stralign='left')}"


def disk_forecast(pipeline: Pipeline, hardware: Hardware) -> str:
    """Return a sentence on the disk space that the run's unfinished work will take."""
    pending = pending_jobs(pipeline)
    parts: Counter[str] = Counter()
    for artifact in (artifact for job in pending for artifact in (job, *job.side_outputs()) if not artifact.exists()):
        parts[artifact.output.partition("/")[0]] += int(artifact.stored_bytes())
    listed = ", ".join(f"{folder} {gigabytes(size)}" for folder, size in parts.most_common() if size)
    text = f"Disk: about {gigabytes(parts.total())} GB more in {pipeline.results}{f' ({listed})' if listed else ''}"
    text += f", where {free_bytes(pipeline.results) / 1e9:,.1f} GB are free."
    if scratch := max((_with_neighbours(job, hardware).scratch_bytes for job in pending), default=0):
        text += f" A stage takes up to {gigabytes(scratch)} GB more while it runs."
    model = pipeline.run.model
    if model.commit and not hub.is_fetched(model.name, model.commit):
        text += f" The model's download takes {gigabytes(model.layout.size_bytes)} GB in the Hub's cache."
    return text


def disk_warnings(pipeline: Pipeline, jobs: list[Stage]) -> list[str]:
    needed = sum(item.stored_bytes() for job in jobs for item in (job, *job.side_outputs()) if not item.exists())
    if needed <= (free := free_bytes(pipeline.results)):
        return []
    return [
        f"This run stores about {gigabytes(needed)} GB more in {pipeline.results}, where {gigabytes(free)} GB are "
        "free. Free some, or ask for fewer models; --dry-run shows what takes it."
    ]


def run_warnings(jobs: list[Stage], hardware: Hardware) -> list[str]:
    return list(dict.fromkeys(warning for job in jobs for warning in job.warnings(hardware)))


def pending_jobs(pipeline: Pipeline) -> list[Stage]:
    """Return the jobs that a whole run has yet to do. A finished job needs none of its inputs again."""
    wanted = (job for stage in pipeline.stages.values() for job in stage.wanted(pipeline) if job.can_run)
    waiting: list[Artifact] = list(wanted)
    pending = {}
    while waiting:
        job = waiting.pop()
        if isinstance(job, Stage) and job.path not in pending and not job.exists():
            pending[job.path] = job
            waiting += [item for items in job.prerequisites().values() for item in items]
    return list(pending.values())


def gigabytes(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.0f}" if size_bytes >= 100e9 else f"{size_bytes / 1e9:.3g}"


def _with_neighbours(job: Stage, hardware: Hardware) -> Resources:
    """Return a job's resources, with the host memory and disk of all its stage's jobs that run beside it."""
    count = 1 if hardware.on_cluster else job.jobs_at_once(job.resources(hardware).gpus)
    share = replace(hardware.machine, host_bytes=hardware.machine.host_bytes // count)
    needs = job.resources(replace(hardware, machine=share))
    return replace(needs, host_bytes=count * needs.host_bytes, scratch_bytes=count * needs.scratch_bytes)


def _describe(hardware: Hardware) -> str:
    machine = hardware.machine
    if machine.on_cpu:
        return (
            f"Estimated needs on a CPU with {gigabytes(machine.device_bytes)} GB. "
            "To plan for a cluster's GPUs, set device=cuda and max_memory_gb."
        )
    devices = f"{hardware.gpus or 'any number of'} GPU(s) of {gigabytes(machine.device_bytes)} GB"
    assumed = "" if hardware.is_measured else " (assumed: set max_memory_gb)"
    return f"Estimated needs on {devices}{assumed}, with {gigabytes(machine.host_bytes)} GB of host memory."
