"""Tell the user what a run will need before it starts: memory and disk per stage, and what won't fit."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from winnow.evaluate.memory import cache_bytes
from winnow.model import hub
from winnow.run.resolve.run import Run
from winnow.stages.base.host import Host
from winnow.stages.base.resources import Hardware, Resources, gigabytes
from winnow.stages.base.stage import Stage
from winnow.store.files import free_bytes


def overview(run: Run, jobs: list[Stage], host: Host) -> str:
    """Return what `inspect` prints."""
    layout, routing = run.model.layout, run.model.layout.routing
    kept = {variant.ratio: variant.groups for variant in run.variants if variant.steps}
    lines = [
        f"{run.model.name}: {layout.model_type}, {layout.parameters:,} parameters, {layout.size_bytes / 1e9:.2f} GB"
        f" in {layout.quantisation or layout.dtype}",
        f"{len(layout.moe_layers)} layers of {layout.experts} experts in {routing.groups} group(s), "
        f"{routing.top_k} per token; {len(layout.mtp_layers)} more for multi-token prediction",
        *(f"ratio={ratio} keeps {experts} experts per layer" for ratio, experts in kept.items()),
        f"\n{models_table(run)}\n\n{needs_table(jobs, host.hardware)}",
        *(f"Warning: {warning}" for warning in run_warnings(jobs, host.hardware)),
    ]
    return "\n".join(lines)


def outlook(run: Run, pending: list[Stage], hardware: Hardware) -> str:
    """Return a run's first lines: its models, and the disk space and time of its unfinished jobs."""
    sizes = (f" ({gigabytes(item.predicted_bytes)} GB)" if item.predicted_bytes else "" for item in run.variants)
    models = "; ".join(variant.label + size for variant, size in zip(run.variants, sizes, strict=True))
    minutes = sum(job.resources(hardware).minutes for job in pending)
    time = f"{minutes / 60:,.0f} hours" if minutes > 120 else f"{max(1, minutes):.0f} minute(s)"
    return (
        f"Making {models}.\nThat stores about {gigabytes(_bytes_to_store(pending).total())} GB, and may take {time} "
        f"of {'eight cores' if hardware.machine.on_cpu else 'one GPU'}, at a rough guess."
    )


def models_table(run: Run) -> str:
    """Return each model's predicted size, and what its key-value cache adds."""
    layout = run.model.layout
    rows = [["original", layout.experts, gigabytes(layout.size_bytes)]]
    rows += [
        [variant.label, variant.experts, gigabytes(variant.predicted_bytes) if variant.predicted_bytes else "unknown"]
        for variant in run.variants
    ]
    cache = f"The KV cache adds up to {gigabytes(1000 * cache_bytes(layout, 2))} GB per 1,000 tokens, in 16 bits."
    return f"{tabulate(rows, ['model', 'experts', 'weights GB'], disable_numparse=True, stralign='left')}\n{cache}"


def needs_table(jobs: list[Stage], hardware: Hardware) -> str:
    """Return, per stage, the most memory that it takes at once and the disk space of all its jobs, in GB."""
    rows = []
    for name in dict.fromkeys(job.name for job in jobs):
        alike = [job for job in jobs if job.name == name]
        needs = [_with_neighbours(job, jobs, hardware) for job in alike]
        stored = sum(artifact.stored_bytes() for job in alike for artifact in (job, *job.side_outputs()))
        sizes = [max(getattr(need, part) for need in needs) for part in ("device_bytes", "host_bytes", "scratch_bytes")]
        if stored or any(sizes):
            rows.append([name, max(need.gpus for need in needs), *map(gigabytes, [*sizes, stored])])
    headers = ["stage", "GPUs", "device GB", "host GB", "temporary disk GB", "stored GB"]
    return f"{_describe(hardware)}\n{tabulate(rows, headers, disable_numparse=True, stralign='left')}"


def disk_forecast(run: Run, pending: list[Stage], host: Host) -> str:
    """Return a sentence on the disk space that the run's unfinished work will take."""
    parts = _bytes_to_store(pending)
    listed = ", ".join(f"{folder} {gigabytes(size)}" for folder, size in parts.most_common() if size)
    text = f"Disk: about {gigabytes(parts.total())} GB more in {host.results}{f' ({listed})' if listed else ''}"
    text += f", where {free_bytes(host.results) / 1e9:,.1f} GB are free."
    if scratch := max((_with_neighbours(job, pending, host.hardware).scratch_bytes for job in pending), default=0):
        text += f" A stage takes up to {gigabytes(scratch)} GB more while it runs."
    if run.model.commit and not hub.is_fetched(run.model.name, run.model.commit):
        text += f" The model's download takes {gigabytes(run.model.layout.size_bytes)} GB in the Hub's cache."
    return text


def disk_warnings(jobs: list[Stage], results: Path) -> list[str]:
    if (needed := _bytes_to_store(jobs).total()) <= (free := free_bytes(results)):
        return []
    return [
        f"This run stores about {gigabytes(needed)} GB more in {results}, where {gigabytes(free)} GB are "
        "free. Free some, or ask for fewer models; --dry-run shows what takes it."
    ]


def run_warnings(jobs: list[Stage], hardware: Hardware) -> list[str]:
    return list(dict.fromkeys(warning for job in jobs for warning in job.warnings(hardware)))


def jobs_at_once(job: Stage, jobs: list[Stage], gpus: int) -> int:
    """Return how many jobs of its stage share the host, if each takes that many of its devices."""
    alike = sum(other.name == job.name for other in jobs)
    return max(1, min(job.host.hardware.gpus // gpus, alike)) if gpus else 1


def _bytes_to_store(jobs: list[Stage]) -> Counter[str]:
    """Return what the jobs will add to each folder."""
    parts: Counter[str] = Counter()
    for artifact in (artifact for job in jobs for artifact in (job, *job.side_outputs()) if not artifact.exists()):
        parts[artifact.output.partition("/")[0]] += int(artifact.stored_bytes())
    return parts


def _with_neighbours(job: Stage, jobs: list[Stage], hardware: Hardware) -> Resources:
    """Return a job's resources, with the host memory and disk of all its stage's jobs that run beside it."""
    count = 1 if hardware.on_cluster else jobs_at_once(job, jobs, job.resources(hardware).gpus)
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
