"""Say which runtimes load a checkpoint, and with which commands. This module imports no torch."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from winnow.model.architecture.layout import Layout
from winnow.model.architecture.split import NODE_GPUS, USUAL_GPU_BYTES

_MOST_FULL = 0.8  # of the GPUs' memory, for weights. vLLM takes 0.9, and needs a cache.


def serving_commands(
    folder: Path, record: dict[str, Any], layout: Layout | None, gpu_bytes: float = 0
) -> dict[str, str]:
    """Return the command for each runtime that takes the checkpoint.

    `layout` is the original's. vLLM's command takes the fewest GPUs of that memory, or of 80 GB, that hold the weights.
    """
    quantisation = record.get("quantisation", {})
    runtimes = quantisation.get("runtimes", ("vllm", "transformers"))
    flags = gpu_flags(record, layout) if layout else {}
    needed = record["size_bytes"] / (_MOST_FULL * (gpu_bytes or USUAL_GPU_BYTES))
    gpus = min((count for count in flags if count >= needed), default=max(flags, default=1))
    words = {
        # Without `auto`, vLLM stops if the cache can't hold the longest context that the model knows.
        "vllm": ["vllm", "serve", str(folder), *flags.get(gpus, []), "--max-model-len", "auto"],
        "transformers": ["transformers", "serve", str(folder)],
        "llama.cpp": ["llama-server", "--jinja", "--model", str(folder / quantisation.get("file", ""))],
    }
    lacking = "vllm" if layout and not layout.in_vllm else None
    return {runtime: shlex.join(words[runtime]) for runtime in runtimes if runtime != lacking}


def gpu_flags(record: dict[str, Any], layout: Layout) -> dict[int, list[str]]:
    """Return vLLM's flags for each number of a node's GPUs that it can split the checkpoint over."""
    split, flags = layout.split, dict[int, list[str]]({1: []})
    if scheme := record.get("quantisation", {}).get("scheme"):
        split = replace(split, group_size=scheme["group_size"] or 1, planned=record["quantisation"].get("gpus", 1))
    for gpus in range(2, NODE_GPUS + 1):
        if split.allows(gpus, expert_parallel=True):
            flags[gpus] = [
                "--tensor-parallel-size",
                str(gpus),
                *["--enable-expert-parallel"] * (not split.allows(gpus)),
            ]
    return flags
