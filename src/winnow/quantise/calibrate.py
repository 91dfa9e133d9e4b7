"""Sweep the calibration data through a model, quantising each layer on the way."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from torch import Tensor

from winnow.engine.runner import LayerRunner
from winnow.engine.sweep import Step, sweep
from winnow.prune.methods.calibration import Weighted
from winnow.prune.refit.layers import LayerRefit
from winnow.quantise.layer import Packed, fit_layer
from winnow.quantise.matrix import Matrix
from winnow.quantise.memory import gptq_budget
from winnow.store.saves import Saves


def fit_layers(
    runner: LayerRunner,
    matrices: Mapping[int, Sequence[Matrix]],
    bits: float,
    parts: Sequence[Weighted],
    original: LayerRunner | None,
    saves: Saves,
    description: str,
    unwritten: int | None,
) -> Iterator[tuple[int, Packed]]:
    """Yield each layer since the last save: its index and its stored tensors. `bits` is as in `gptq_budget`.

    Each layer sees the stream that the quantised layers before it give. With an `original`, its experts' down
    projections are first refitted to the original's stream, on the first part and checked on the second.
    A save beyond `unwritten`, the first layer whose tensors the caller lacks, is not used.
    """
    sources, weights = [part.tokens for part in parts], [part.weights for part in parts]
    budget = partial(gptq_budget, bits=bits, original=original.weights.layout if original else None)
    for step in sweep(runner, sources, budget, description, saves, original=original, unwritten=unwritten):
        before_down = partial(_refit, step, weights) if original else None
        yield step.index, fit_layer(step, matrices.get(step.index, ()), weights, before_down)


def _refit(step: Step, weights: Sequence[Tensor]) -> None:
    """Adjust the layer's down projections in place. Its streams stay, since they must pass the rounded layer."""
    down = step.runner.weights.architecture.weights_of(step.layer)["down"]
    refitted, _ = LayerRefit(step.trial(), weights).solve(down)
    if refitted is not None:
        down.copy_(refitted)
