"""The original's own container, in which a pruned model is written first."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from winnow.model.architecture.layout import Layout
from winnow.model.architecture.split import NODE_GPUS, USUAL_GPU_BYTES, Split
from winnow.quantise.containers.base import Container, Format, FormatSizes, Record, Serving, Sizing

_MOST_FULL = 0.8  # of the GPUs' memory, for weights. vLLM takes 0.9, and needs a cache.


class Safetensors(Container):
    """Holds the original's tensors under their names and in their types. `prune.checkpoint` writes it."""

    name = "safetensors"
    runtimes = ("vllm", "transformers")
    quantises = False

    def predict(self, formats: Sequence[Format], sizing: Sizing) -> dict[str, FormatSizes]:
        layout = sizing.model.layout
        sizes = {count: layout.bytes_with(count) for count in sizing.counts}
        return {format.name: FormatSizes(size_bytes=sizes, runtimes=self._runtimes({}, layout)) for format in formats}

    def serving_commands(self, folder: Path, record: Record, layout: Layout | None, serving: Serving) -> dict[str, str]:
        """vLLM's command takes the fewest GPUs that hold the weights."""
        flags = self.gpu_flags(record, layout)
        needed = record["size_bytes"] / (_MOST_FULL * (serving.gpu_bytes or USUAL_GPU_BYTES))
        gpus = min((count for count in flags if count >= needed), default=max(flags, default=1))
        placing = [] if serving.gpu_room else flags.get(gpus, [])
        placing += ["--gpu-memory-utilization", f"{serving.gpu_share:g}"] if serving.gpu_share else []
        words = {
            # Without `auto`, vLLM stops if the cache can't hold the longest context that the model knows.
            "vllm": ["vllm", "serve", str(folder), *placing, "--max-model-len", str(serving.context or "auto")],
            "transformers": ["transformers", "serve", str(folder)],
        }
        return {runtime: shlex.join(words[runtime]) for runtime in self._runtimes(record, layout)}

    def gpu_flags(self, record: Record, layout: Layout | None) -> dict[int, list[str]]:
        if not layout or "vllm" not in self._runtimes(record, layout):
            return {}
        split, flags = self._split(record, layout), dict[int, list[str]]({1: []})
        for gpus in range(2, NODE_GPUS + 1):
            if split.allows(gpus, expert_parallel=True):
                whole_experts = [] if split.allows(gpus) else ["--enable-expert-parallel"]
                flags[gpus] = ["--tensor-parallel-size", str(gpus), *whole_experts]
        return flags

    def library(self, record: Record) -> str:
        return "transformers" if "transformers" in self._offered(record) else "vllm"

    def _runtimes(self, record: Record, layout: Layout | None) -> list[str]:
        return [runtime for runtime in self._offered(record) if runtime != "vllm" or not layout or layout.in_vllm]

    def _offered(self, record: Record) -> Sequence[str]:
        return self.runtimes

    def _split(self, record: Record, layout: Layout) -> Split:
        return layout.split
