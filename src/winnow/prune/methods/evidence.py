"""Define what a method may know about one layer.

Letters: T probe tokens, E experts, K experts per token, D stream width, I expert width.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from winnow.model.architecture.expert_weights import ExpertWeights
from winnow.model.architecture.layout import Routing
from winnow.prune.observe.probe import Probe
from winnow.prune.observe.statistics import Statistics

_LEAST_ELEMENTS = 2**24  # of the experts' outputs; any machine that can load a layer has room for these
_BYTES_PER_ELEMENT = 32  # up to five float32 copies of a chunk are alive at once, and the rest is a margin
_WIDTH_PER_TOKEN = 8  # with I / 8 tokens, a float32 copy of a chunk takes a twelfth of the experts' bytes in bfloat16


@dataclass(frozen=True)
class ProbedLayer:
    """A ProbedLayer holds a layer's probe and experts, on one device."""

    probe: Probe
    weights: ExpertWeights
    run_all: Callable[[Tensor, Tensor], Tensor]  # every expert's ungated output, [E, T, D], from inputs and logits
    free_bytes: int | None = None  # on the device, once the probe and the experts are loaded
    chunk_tokens: int | None = None  # that go through the experts at once; by default `tokens_per_chunk` decides

    @cached_property
    def share(self) -> Tensor:
        """Return each token's share of the calibration set: [T], summing to 1."""
        return self.probe.weight / self.probe.weight.sum()

    @property
    def logits(self) -> Tensor:
        return self.probe.logits

    @cached_property
    def gram(self) -> Tensor:
        """Return, per token, the inner products of all experts' outputs: [T, E, E]."""
        gram = self.logits.new_empty(*self.logits.shape, self.logits.shape[1], dtype=torch.float32)
        for rows, outputs in self._outputs():
            gram[rows] = outputs @ outputs.mT
        return gram

    def summed_outputs(self, weight: Tensor) -> Tensor:
        """Return each expert's outputs, summed over the tokens with the weights [T, E]: [E, D]."""
        sums = (torch.einsum("te,ted->ed", weight[rows], outputs) for rows, outputs in self._outputs())
        return reduce(torch.add, sums)

    def _outputs(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk's rows, and every expert's output for them: [t, E, D]."""
        step = self.chunk_tokens or tokens_per_chunk(self.weights["down"], len(self.share), self.free_bytes)
        scale = self.weights.get("expert_scale")
        for start in range(0, len(self.share), step):
            rows = slice(start, start + step)
            outputs = self.run_all(self.probe.inputs[rows], self.logits[rows]).transpose(0, 1).float()
            yield rows, outputs if scale is None else outputs * scale[:, None]


@dataclass(frozen=True)
class Evidence:
    statistics: Statistics
    routing: Routing
    protected: Tensor  # [E], true for experts that must stay as they are
    seed: tuple[int, int]  # the run's, and the layer's index
    load: Callable[[], ProbedLayer]

    @cached_property
    def probed(self) -> ProbedLayer:
        """Return the probe and experts. They are loaded on first use, since most scores need no weights."""
        return self.load()


def tokens_per_chunk(down: Tensor, probe_tokens: int, free_bytes: int | None) -> int:
    """Return how many probe tokens go through all experts at once, given their down projections [E, D, I].

    Each chunk launches every expert's kernels and reads every expert's weights anew, so small chunks are slow.
    On a CPU it follows from the shape alone, because results there must not change by a bit with the free memory.
    So it does wherever `free_bytes` is unknown.
    """
    experts, stream_width, expert_width = down.shape
    per_token = experts * stream_width
    least = max(1, _LEAST_ELEMENTS // per_token)
    if down.is_cpu or free_bytes is None:
        return max(least, expert_width // _WIDTH_PER_TOKEN)
    gram_bytes = 4 * probe_tokens * experts**2
    fitting = max(1, (free_bytes - gram_bytes) // (_BYTES_PER_ELEMENT * per_token))
    # A power of two, so that small changes in free memory seldom change the rounding.
    return max(least, 1 << (fitting.bit_length() - 1))
