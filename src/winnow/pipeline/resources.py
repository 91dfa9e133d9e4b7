"""What each job asks of the scheduler, derived from the model. Each attempt gets more memory and time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from winnow.methods.catalog import find_method
from winnow.pipeline.artifacts import Artifacts
from winnow.pipeline.keys import split_key
from winnow.pipeline.subjects import Subject

_GPU_GB = 80  # assumed of a cluster's, unless max_memory_gb is set
_BASE_GB, _BASE_MINUTES = 3, 15  # Python with torch, and its start from a shared file system
_GB_PER_MINUTE = 10  # read from that file system
_FLOPS = 5e13  # a cautious figure for one GPU; a job that runs out of time goes on from where it was
_CORES_PER_GPU, _GRADERS = 4, 8


@dataclass(frozen=True)
class Request:
    gb: float = 0
    minutes: float = 0
    gpus: int = 0
    cores: int = 1  # on a cluster; on a workstation, more than one means all


class JobRequests:
    """`workflow` is Snakemake's. Its executor is known only after parsing, so everything is a function."""

    def __init__(self, artifacts: Artifacts, workflow: Any) -> None:
        self._artifacts, self._settings, self._workflow = artifacts, artifacts.settings, workflow
        self._layout = layout = artifacts.run.model.layout
        self._gb = max(layout.size_bytes, 2 * layout.parameters) / 1e9  # as it is computed with
        self._layer_gb = self._gb / len(layout.moe_layers)

    def of(self, stage: str) -> dict[str, Callable[..., Any]]:
        def request(wildcards: Any) -> Request:
            return self._request(stage, wildcards.key)

        return {
            "mem_mb": lambda wildcards, attempt: math.ceil(1000 * (_BASE_GB + request(wildcards).gb) * attempt),
            "runtime": lambda wildcards, attempt: math.ceil((_BASE_MINUTES + request(wildcards).minutes) * attempt),
            # Snakemake may cap `threads` at the submitting host's cores.
            "cpus_per_task": lambda wildcards: request(wildcards).cores if self._on_cluster else 0,
            "gpu": lambda wildcards: request(wildcards).gpus,
            # SLURM's plugin would turn a profile's type into a GPU for every job.
            "gpu_model": lambda wildcards: self._gpu_model() if request(wildcards).gpus else "",
        }

    def threads(self, stage: str) -> Callable[[Any], int]:
        def count(wildcards: Any) -> int:
            request, devices = self._request(stage, wildcards.key), len(self._artifacts.run.devices.ids)
            if self._on_cluster or request.cores == 1:
                return request.cores
            # Snakemake counts cores alone, so a job's share of them is its share of the devices.
            share = request.gpus / devices if request.gpus and devices else 1
            return max(1, int(self._workflow.cores * min(1, share)))

        return count

    @property
    def _on_cluster(self) -> bool:
        return self._workflow.non_local_exec or self._workflow.remote_exec

    def _gpu_model(self) -> str:
        default = (self._workflow.resource_settings.default_resources or {}).get("gpu_model")
        return str(default.value or "") if default else ""

    def _request(self, stage: str, key: str) -> Request:
        artifacts, settings = self._artifacts, self._settings
        tokens = sum(own.spec.count for own in artifacts.tokens.values()) * settings.batch_size * settings.seq_len
        key, (_, parts) = split_key(key)
        if stage in ("observe", "generate") and parts < settings.shards:  # it only joins the shards
            return Request(gb=2 * self._layer_gb, minutes=self._gb / _GB_PER_MINUTE / 10)
        match stage:
            case "sample":
                return Request(gb=1 + tokens * 1e-7, minutes=tokens * 1e-6, cores=4)
            case "observe":
                return self._layered(tokens / settings.shards)
            case "plan":
                method = find_method(artifacts.variant(key).method)
                if method.kind == "score" and not method.reroutes:
                    return Request(gb=self._layer_gb if self._layout.mtp_layers else 0)
                return self._layered(settings.probe_tokens * self._layout.experts)
            case "refit":
                return self._layered(10 * min(tokens, settings.refit_tokens))
            case "fidelity":
                return self._layered(4 * settings.seq_len * len(artifacts.heldout))
            case "write":
                return Request(gb=2 * self._layer_gb, minutes=2 * self._gb / _GB_PER_MINUTE)
            case "generate":
                return self._whole(
                    artifacts.evaluation(key).subject, settings.samples * (20 if settings.thinking else 2)
                )
            case "harness":
                return self._whole(artifacts.harness(key).subject, 4 * len(settings.lm_eval_tasks))
            case "grade":
                return Request(gb=_GRADERS, minutes=5 * settings.samples, cores=_GRADERS)
        return Request()

    def _layered(self, tokens: float) -> Request:
        """A stage of the layer runner, which needs one device, and passes a few layers through the host at a time."""
        # Attention and shared experts are counted as much again as the routed ones.
        flops = 4 * self._layout.parameters * self._layout.routing.top_k / self._layout.experts * tokens
        return self._accelerated(1, 4 * self._layer_gb, self._gb / _GB_PER_MINUTE + flops / _FLOPS / 60)

    def _whole(self, subject: Subject, passes: float) -> Request:
        """Generation reads the weights again and again. A compared model is taken to be as large as the original."""
        gb = self._gb * (subject.variant.experts / self._layout.experts if subject.variant else 1)
        needed = math.ceil(1.2 * gb / (self._settings.max_memory_gb or _GPU_GB))  # with room for the cache
        local = 0 if self._on_cluster else len(self._artifacts.run.devices.ids)
        # Tensor parallelism wants a power of two. A quantised model is decoded in the host's memory.
        gpus = local or 1 << (needed - 1).bit_length()
        return self._accelerated(gpus, gb if self._layout.quantisation else gb / 4, (1 + passes) * gb / _GB_PER_MINUTE)

    def _accelerated(self, gpus: int, gb: float, minutes: float) -> Request:
        if self._settings.device == "cpu":
            return Request(self._settings.max_memory_gb or 4 * self._gb, 100 * minutes, cores=2 * _CORES_PER_GPU)
        gpus = self._settings.gpus_per_job or gpus
        return Request(gb, minutes, gpus, _CORES_PER_GPU * gpus)
