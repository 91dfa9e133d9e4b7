"""Adjust the kept experts' down projections so that the smaller model's residual stream matches the original's.

Both models run side by side, a layer at a time, so each layer also mends the errors of those before it. Where the
stream is not linear in the experts' output, as when a norm follows them, that output is fitted instead.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from winnow.engine.backends import intercept, routed_rows, run_experts
from winnow.engine.batch import Batch
from winnow.engine.experts import inner_activation, ungated
from winnow.engine.offload import Offloaded, Table
from winnow.engine.runner import LayerRunner
from winnow.engine.sweep import Step, sweep
from winnow.model.architecture.expert_weights import ExpertWeights
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.memory import refit_budget
from winnow.prune.methods.calibration import REFIT_EXPONENT, Weighted, discounted, token_frequencies
from winnow.prune.refit.ridge import Equations, Fit, fit_down_projections
from winnow.store.saves import Saves

log = logging.getLogger(__name__)

_LINEAR_WITHIN = 0.05  # well above rounding in bfloat16, and well below the effect of a norm
_PARTS = range(2)  # the sweep's sources: the sequences to fit on, and those to check on


class _Routed(NamedTuple):
    """Holds the inputs, routing and output of a layer's experts, for the tokens of a batch that are not padding."""

    inputs: Tensor
    chosen: Tensor
    gates: Tensor
    output: Tensor


def refit_layers(
    runner: LayerRunner,
    planned: PlannedExperts,
    fitting: Weighted,
    checking: Weighted,
    saves: Saves | None = None,
    description: str = "refit",
    unwritten: int | None = None,
) -> Iterator[tuple[int, ExpertWeights, Fit]]:
    """Yield each MoE layer since the last save: its index, the tensors that replace the planned ones, and its fit."""
    sources, budget = [fitting.tokens, checking.tokens], partial(refit_budget, kept=planned.plan.experts)
    parts = list(zip((fitting.weights, checking.weights), token_frequencies(sources), strict=True))
    for step in sweep(runner, sources, budget, description, saves, original=runner, unwritten=unwritten):
        assert step.original
        if step.index in runner.weights.layout.moe_layers:
            weights = [discounted(*part, step.index, REFIT_EXPONENT) for part in parts]
            yield step.index, *_refit_planned(step, planned, weights)
        else:
            step.use(step.original.layer)  # a plan leaves it as it is


def _refit_planned(step: Step, planned: PlannedExperts, weights: Sequence[Tensor]) -> tuple[ExpertWeights, Fit]:
    """Fit one layer of a plan, and take both models' streams through it."""
    runner, index, refit = step.runner, step.index, LayerRefit(step, weights)
    # The down projections stay in their stored precision, since the change is added to them.
    read = partial(planned.layer, index, runner.compute.device, {"gate_up": runner.compute.dtype})
    experts = read()
    step.use(runner.build_layer(index, experts))
    down = experts["down"]
    del experts  # so that the solver gets their room
    refitted, fit = refit.solve(down)
    replaced: ExpertWeights = {} if refitted is None else {"down": runner.weights.rounded(index, "down", refitted)}
    del refitted
    if not refit.scale:
        del down, refit
        step.use(runner.build_layer(index, read() | replaced))
        step.advance()
        step.release()
    elif replaced:
        refit.add_change(replaced["down"], down)
    # What must be encoded is left on the device, where that is faster and leaves fewer bytes to copy.
    return replaced if runner.weights.map.format else {role: tensor.cpu() for role, tensor in replaced.items()}, fit


class LayerRefit:
    """Fits the down projections of a step's layer to the original's stream.

    The original's streams are taken through at once, and its layer is dropped before the smaller one is needed.
    `weights` says how many times each token counts: [sequences, length], for the two parts.
    """

    def __init__(self, step: Step, weights: Sequence[Tensor]) -> None:
        assert step.original
        self._step, self._original, self._weights = step, step.original, weights
        self._equations: list[Equations] = []
        self._importance: list[Tensor] = []  # each token's factor, [T, 1]
        self.scale = _output_scale(self._original)
        self._errors = [self._table(part) for part in _PARTS]
        for part, targets in enumerate(self._errors):
            if self.scale:
                self._original.advance(source=part)
            else:  # the experts' output is what must be matched
                self._original.advance(partial(_listening, self._original), partial(_keep_output, targets), source=part)
        self._original.release()

    def solve(self, down: Tensor) -> tuple[Tensor | None, Fit]:
        """Return the layer's `down` with the change, or None where no change did best, and the fit.

        The step's layer is released. With a `scale`, its streams have then passed the layer as it was.
        """
        features = [self._features(part) for part in _PARTS]
        self._step.release()
        if self.scale:  # only now, when the experts' inputs have been dropped
            for part in _PARTS:
                self._fill_stream_error(part, self.scale)
        self._equations = [Equations(self._errors[part].stored, features[part]) for part in _PARTS]
        change, fit = fit_down_projections(down, self._equations[0], self._equations[1], self._step.runner.offload)
        log.info("Layer %d: ridge %s leaves %s of the error", self._step.index, fit.strength, fit.error_share)
        if change is None:
            return None, fit
        summed, change = down + change, None  # each is as large as the solver's state
        return summed.to(down.dtype), fit

    def add_change(self, refitted: Tensor, down: Tensor) -> None:
        """Add the change's effect to the step's streams. With a `scale` they are linear in it, so no layer runs."""
        assert self.scale
        batches, offload = self._step.batches, self._step.runner.offload
        for part, equations in enumerate(self._equations):
            added = equations.error  # its room, now that the fit is done
            added.get().zero_()
            for expert, (rows, stored) in equations.features.items():
                features, change = stored.get().to(rows.device), refitted[expert].float() - down[expert].float()
                added.add_to_rows(rows, features @ change.T.to(features.dtype))
            for place, span in self._spans(part):
                batch, importance = batches[place], self._importance[part][span]
                piece = added.get()[span].to(importance.device) * (self.scale / importance)
                hidden = batch.hidden
                hidden = hidden.flatten(0, 1).index_add(0, batch.real, piece.to(hidden.dtype)).view_as(hidden)
                batches[place] = replace(batch, outputs=(offload.put_later(hidden), *batch.outputs[1:]))
            offload.wait()

    def _features(self, part: int) -> dict[int, tuple[Tensor, Offloaded]]:
        """Run the smaller model's layer, and return the features of its `Equations`.

        With a scale, its streams are advanced. Without, they stay, and the stored targets become the errors.
        """
        step, inputs, routing, factors = self._step, self._table(part), [], []

        def keep(batch: Batch, seen: list[_Routed]) -> None:
            (routed,) = seen
            span = inputs.append(routed.inputs)
            routing.append((routed.chosen, routed.gates))
            if not self.scale:
                error = self._errors[part].stored.get()[span]
                target = error.to(routed.output.device)
                factors.append(_importance(target, batch, self._weights[part]))
                error.copy_((target - routed.output.float()) * factors[-1])

        step.advance(partial(_listening, step), keep, source=part, is_rehearsal=not self.scale)
        if self.scale:
            originals = (self._original.batches[place] for place, _ in self._spans(part))
            factors = [_importance(_tokens(batch), batch, self._weights[part]) for batch in originals]
        self._importance.append(importance := torch.cat(factors))
        chosen, gates = map(torch.cat, zip(*routing, strict=True))
        experts, features = step.runner.experts_of(step.layer), {}
        # float16 has too little range for sums over tokens.
        dtype = torch.bfloat16 if inputs.stored.dtype == torch.bfloat16 else torch.float32
        for expert, rows, gate in routed_rows(chosen, gates, experts.num_experts):
            inner = ungated(experts, partial(inner_activation, experts, expert), inputs.stored.rows(rows), gate)
            features[expert] = rows, step.runner.offload.put((inner * (gate[:, None] * importance[rows])).to(dtype))
        return features

    def _fill_stream_error(self, part: int, scale: float) -> None:
        """Store what the smaller model's experts must add for its stream to equal the original's."""
        for place, span in self._spans(part):
            error = _tokens(self._original.batches[place]) - _tokens(self._step.batches[place])
            self._errors[part].append(error * (self._importance[part][span] / scale))

    def _table(self, part: int) -> Table:
        """Return a table in the best room: each expert gathers its rows, which is slow outside the device."""
        return Table(self._step.runner.offload, max(span.stop for _, span in self._spans(part)), is_hot=True)

    def _spans(self, part: int) -> Iterator[tuple[int, slice]]:
        """Yield the place of each of a part's batches, and its rows among the part's tokens that are not padding."""
        start = 0
        for place, (source, count) in enumerate([(batch.source, len(batch.real)) for batch in self._step.batches]):
            if source == part:
                yield place, slice(start, start := start + count)


@contextmanager
def _listening(step: Step, batch: Batch) -> Iterator[list[_Routed]]:
    """Yield a list that gets what the experts of the step's layer see of the batch."""
    seen: list[_Routed] = []

    def listen(module: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        output = run_experts(module, hidden, chosen, gates)
        seen.append(_Routed(*(tensor.index_select(0, batch.real) for tensor in (hidden, chosen, gates, output))))
        return output

    with intercept(step.runner.experts_of(step.layer), listen):
        yield seen


def _keep_output(targets: Table, _: Batch, seen: list[_Routed]) -> None:
    targets.append(seen[0].output.float())


def _output_scale(step: Step) -> float | None:
    """Return the factor by which the experts' output enters the stream, or None if it is not that simple.

    It is found by trial: the experts give nothing, and then a push as large as the stream.
    """
    runner = step.runner

    def stream(push: Callable[[Tensor], Tensor]) -> Tensor:
        with intercept(runner.experts_of(step.layer), lambda _, hidden, *routing: push(hidden)):
            return _tokens(runner.in_pieces(step.layers, step.batches[-1]))

    still = stream(torch.zeros_like)
    architecture = runner.weights.architecture
    if still.shape[1:] != architecture.common_form("down", architecture.tensors["down"].meta(1)).shape[1:2]:
        return None
    signs = torch.randint(2, still.shape[1:], generator=torch.Generator().manual_seed(0)).to(still.device) * 2 - 1
    push = (signs * still.square().mean().sqrt()).to(runner.compute.dtype)
    moved = stream(lambda hidden: push.to(hidden.dtype).expand_as(hidden).clone()) - still
    scale = (moved / push).mean()
    return float(scale) if (moved - scale * push).norm() < _LINEAR_WITHIN * moved.norm() else None


def _tokens(batch: Batch) -> Tensor:
    return batch.without_padding(batch.hidden).float()


def _importance(target: Tensor, batch: Batch, weights: Tensor) -> Tensor:
    """Return each token's factor, [T, 1]. A norm follows the target, so an error counts relative to its size."""
    counts = batch.without_padding(batch.part_of(weights))[:, None]
    return counts.sqrt() / target.norm(dim=1, keepdim=True).clamp(min=1e-6)
