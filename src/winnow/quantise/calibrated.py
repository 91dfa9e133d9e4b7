"""Round a model's layers in turn as the calibration data sweeps through, for any container.

Each layer sees the stream that the rounded layers before it give, and makes up for some of their errors.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Protocol, TypeVar

from torch import Tensor

from winnow.engine.resume import Totals
from winnow.engine.runner import LayerRunner
from winnow.engine.sweep import Step, sweep
from winnow.errors import WinnowError
from winnow.prune.methods.calibration import Weighted
from winnow.quantise.hessians import Hessian, gather_inputs
from winnow.quantise.memory import expert_batches, gptq_budget
from winnow.quantise.stream_fit import entering_errors, fitted_changes
from winnow.store.saves import Saves


class LayerRounder(Protocol):
    """A rounder stores one layer's matrices in its container, and leaves their rounded values in the layer."""

    @property
    def dense_paths(self) -> Collection[str]:
        """The linear modules whose inputs it needs."""

    @property
    def expert_roles(self) -> Collection[str]:
        """Which of `gate_up` and `down` it rounds."""

    def round_dense(self, hessians: Mapping[str, Hessian]) -> None:
        """Round all but the routed experts. A module whose inputs can't be seen has no XᵀX."""

    def round_experts(self, role: str, experts: range, values: Tensor, hessians: Tensor, change: Tensor | None) -> None:
        """Round some experts' matrices [B, R, C], once `change` is added. `values` is a view of the layer's."""


Rounder = TypeVar("Rounder", bound=LayerRounder)


def round_layers(
    runner: LayerRunner,
    rounder_of: Callable[[Step], Rounder],
    parts: Sequence[Weighted],
    bits: float,
    saves: Saves,
    description: str,
    original: LayerRunner | None = None,
    unwritten: int | None = None,
    totals: Totals | None = None,
) -> Iterator[tuple[int, Rounder]]:
    """Yield each layer since the last save: its index, and its rounder when that has done.

    `parts` are those of `split_sequences`. The stream is fitted to the `original`'s, or by default to that of the
    runner's own unrounded layers, unless a part is empty. `bits` is as in `gptq_budget`, and the rest as in `sweep`.
    """
    if not (parts := [part for part in parts if len(part.tokens)]):
        raise WinnowError("There is no calibration sequence to round with. Give `dataset` more, or raise refit_tokens.")
    sources, weights = [part.tokens for part in parts], [part.weights for part in parts]
    budget = partial(gptq_budget, bits=bits, original=original.weights.layout if original else None)
    beside = (original or runner) if len(parts) > 1 else None
    for step in sweep(runner, sources, budget, description, saves, original=beside, totals=totals, unwritten=unwritten):
        yield step.index, fit_layer(step, rounder_of, weights)


def fit_layer(step: Step, rounder_of: Callable[[Step], Rounder], weights: Sequence[Tensor]) -> Rounder:
    """Round a step's layer. `weights` is as in `gather_inputs`."""
    runner, errors = step.runner, entering_errors(step)
    if step.original:  # first, since the layer may be the one that is rounded in place
        step.original.advance()
        if step.original.runner is runner:
            step.use(step.original.layer)
        step.original.release()
    rounder = rounder_of(step)
    hessians, routed = gather_inputs(step, rounder.dense_paths, weights)
    rounder.round_dense(hessians)
    del hessians
    batches = expert_batches(runner.weights.layout, runner.compute.machine)
    for role in (role for role in ("gate_up", "down") if role in rounder.expert_roles):
        assert routed
        module, is_down = runner.experts_of(step.layer), role == "down"
        stack: Tensor = step.layer.get_parameter(runner.weights.architecture.tensors[role].name)
        stack = stack.mT if module.is_transposed else stack
        fits: Iterator[tuple[Tensor, Tensor | None]]
        if is_down and errors:
            fits = fitted_changes(step, routed, errors, weights, batches)
        else:
            fits = ((routed.estimates(module, experts, stack.shape[2], is_down), None) for experts in batches)
        for experts in batches:
            rounder.round_experts(role, experts, stack[experts.start : experts.stop], *next(fits))
    return rounder
