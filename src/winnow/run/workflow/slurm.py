"""Work around two limits of Snakemake's SLURM plugin, as of its version 2.8."""

import re
import shlex
import subprocess
from functools import cache
from typing import Any

_PLUGIN_GPU_TYPE = re.compile(r"[A-Za-z0-9_.]*")


def gpu_type_resources(gpu_type: str, gpus: int, slurm_extra: str) -> dict[str, str]:
    """Return the resources that request a type of GPU, given the profile's `slurm_extra`.

    The plugin refuses a type with a hyphen, such as a100-80gb. It puts `slurm_extra` last, where a -G overrides the
    --gpus before it.
    """
    if not gpus:  # the plugin would turn a type alone into a GPU
        return {"gpu_model": "", "slurm_extra": slurm_extra}
    if _PLUGIN_GPU_TYPE.fullmatch(gpu_type):
        return {"gpu_model": gpu_type, "slurm_extra": slurm_extra}
    return {"gpu_model": "", "slurm_extra": f"{slurm_extra} -G {shlex.quote(f'{gpu_type}:{gpus}')}".strip()}


@cache
def fail_preempted_jobs() -> None:
    """Make the plugin count a job that was pre-empted for good as failed, so that Snakemake submits it again.

    The plugin waits for SLURM to resume such a job, which a cluster with PreemptMode=CANCEL never does.
    """
    import snakemake_executor_plugin_slurm as plugin

    query = plugin.query_job_status

    async def query_job_status(*arguments: Any) -> Any:
        states, seconds = await query(*arguments)
        for job, state in (states or {}).items():
            if state == "PREEMPTED" and _has_ended(job):
                states[job] = "FAILED"
        return states, seconds

    plugin.query_job_status = query_job_status


def _has_ended(job: str) -> bool:
    """Return whether the controller won't run a job again. Its accounting also says PREEMPTED of one that it will."""
    done = subprocess.run(["squeue", "-h", "-t", "all", "-o", "%T", "-j", job], capture_output=True, text=True)
    return "Invalid job id" in done.stderr if done.returncode else done.stdout.strip() in ("", "PREEMPTED")
