"""Adjust the kept experts' down projections so that the smaller model's residual stream matches the original's.

Both models run side by side, a layer at a time, so each layer also mends the errors of those before it. Where the
stream is not linear in the experts' output, as when a norm follows them, that output is fitted instead.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from winnow.engine.backends import intercept, routed_rows, run_experts
from winnow.engine.batch import Batch, stored_streams, with_streams
from winnow.engine.experts import inner_activation, ungated
from winnow.engine.memory import refit_demand
from winnow.engine.offload import Offloaded, OffloadStore
from winnow.engine.runner import LayerRunner
from winnow.model.architecture.expert_weights import ExpertWeights
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.methods.calibration import Weighted
from winnow.prune.methods.token_frequency import REFIT_EXPONENT, discounted, token_frequencies
from winnow.prune.refit.ridge import Equations, Fit, fit_down_projections
from winnow.store.saves import Saves

_LINEAR_WITHIN = 0.05  # well above rounding in bfloat16, and well below the effect of a norm


class _Routed(NamedTuple):
    """Holds the inputs, routing and output of a layer's experts, for the tokens of a batch that are not padding."""

    inputs: Tensor
    chosen: Tensor
    gates: Tensor
    output: Tensor


@dataclass
class Streams:
    """Holds the residual streams of the same sequences in both models."""

    original: list[Batch]
    smaller: list[Batch]
    weights: Tensor  # [sequences, length]

    def __post_init__(self) -> None:
        ends = list(accumulate((len(batch.real) for batch in self.original), initial=0))
        self.rows = [slice(*pair) for pair in pairwise(ends)]  # each batch's, among the tokens that are not padding


class _Table:
    """A table has a row for each token of some streams. It is filled in place, so that it is never stored twice.

    Each expert gathers its rows, which is slow outside the device, so a table gets the best room.
    """

    def __init__(self, offload: OffloadStore, streams: Streams) -> None:
        self._offload, self._rows = offload, streams.rows
        self._stored: Offloaded | None = None

    @property
    def stored(self) -> Offloaded:
        assert self._stored is not None
        return self._stored

    def __getitem__(self, place: int) -> Tensor:
        return self.stored.get()[self._rows[place]]

    def __setitem__(self, place: int, values: Tensor) -> None:
        if self._stored is None:
            self._stored = self._offload.zeros((self._rows[-1].stop, values.shape[1]), values.dtype, is_hot=True)
        self[place].copy_(values)


def refit_layers(
    runner: LayerRunner,
    planned: PlannedExperts,
    fitting: Weighted,
    checking: Weighted,
    saves: Saves | None = None,
) -> Iterator[tuple[int, ExpertWeights, Fit]]:
    """Yield each MoE layer since the last save: its index, the tensors that replace the planned ones, and its fit."""
    saves, layout = saves or Saves(), runner.weights.layout
    count, length = (
        fitting.tokens.input_ids.numel() + checking.tokens.input_ids.numel(),
        fitting.tokens.input_ids.shape[1],
    )
    runner.prepare(refit_demand(layout, runner.compute.dtype.itemsize, planned.plan.experts, count, length))
    saved, record = runner.resume(saves)
    parts = [
        Streams(list(runner.batches(tokens)), list(runner.batches(tokens)), weights)
        for tokens, weights in (fitting, checking)
    ]
    streams = [batches for part in parts for batches in (part.original, part.smaller)]
    restored = iter(with_streams([batch for batches in streams for batch in batches], saved))
    for batches in streams:
        batches[:] = islice(restored, len(batches))
    del restored

    def to_save(reached: int) -> dict[str, Offloaded | Tensor]:
        return stored_streams([batch for batches in streams for batch in batches] if reached < runner.depth else [])

    frequencies = token_frequencies([fitting.tokens, checking.tokens])
    for index in range(record.get("reached", 0), runner.depth):
        if index in layout.moe_layers:
            for part, given, frequency in zip(parts, (fitting, checking), frequencies, strict=True):
                part.weights = discounted(given.weights, frequency, index, REFIT_EXPONENT)
            yield index, *_refit_layer(runner, index, planned, parts)
        else:
            _advance(runner, runner.layers(range(index, index + 1)), streams)
        runner.offer_save(saves, partial(to_save, index + 1), reached=index + 1)
    runner.log_peaks()


def refit_loaded_layer(
    runner: LayerRunner, original: LayerRunner, index: int, layer: nn.Module, parts: list[Streams]
) -> Fit:
    """Adjust the down projections of `runner`'s layer in place, and take only the original's streams through.

    `parts` are the streams to fit on and to check on.
    """
    parts = [replace(part, smaller=list(part.smaller)) for part in parts]
    errors = [_Table(runner.offload, part) for part in parts]
    scale = _advance_original(original, index, {index: original.build_layer(index)}, parts, errors)
    fitting, checking = _equations(runner, index, layer, parts, errors, scale)
    down = runner.weights.architecture.weights_of(layer)["down"]
    change, fit = fit_down_projections(down, fitting, checking, runner.offload)
    if change is not None:
        down += change
    return fit


def _advance(runner: LayerRunner, layers: dict[int, nn.Module], streams: list[list[Batch]]) -> None:
    for batches in streams:
        runner.advance(layers, batches)


def _refit_layer(
    runner: LayerRunner, index: int, planned: PlannedExperts, parts: list[Streams]
) -> tuple[ExpertWeights, Fit]:
    """Fit one layer, and take both models' streams through it."""
    errors = [_Table(runner.offload, part) for part in parts]
    scale = _advance_original(runner, index, runner.layers(range(index, index + 1)), parts, errors)
    # The down projections stay in their stored precision, since the change is added to them.
    read = partial(planned.layer, index, runner.compute.device, {"gate_up": runner.compute.dtype})
    weights = read()
    down, layer = weights["down"], [runner.build_layer(index, weights)]
    del weights  # and the layer is handed over, so that the solver gets their room
    fitting, checking = _equations(runner, index, layer.pop(), parts, errors, scale)
    change, fit = fit_down_projections(down, fitting, checking, runner.offload)
    replaced: ExpertWeights = {}
    if change is not None:
        summed, change = down + change, None  # each is as large as the solver's state
        replaced["down"] = runner.weights.rounded(index, "down", summed.to(down.dtype))
        del summed
    if not scale:
        del down, fitting, checking, errors
        _advance(runner, {index: runner.build_layer(index, read() | replaced)}, [part.smaller for part in parts])
    elif replaced:
        for part, equations in zip(parts, (fitting, checking), strict=True):
            _add_change(runner, part, equations, replaced["down"], down, scale)
    # What must be encoded is left on the device, where that is faster and leaves fewer bytes to copy.
    return replaced if runner.weights.map.format else {role: tensor.cpu() for role, tensor in replaced.items()}, fit


def _equations(
    runner: LayerRunner, index: int, layer: nn.Module, parts: list[Streams], errors: list[_Table], scale: float | None
) -> list[Equations]:
    """Return each part's equations. With a scale, the smaller model's streams are taken through the layer."""
    features = [_features(runner, index, layer, *pair, scale) for pair in zip(parts, errors, strict=True)]
    del layer
    if scale:  # only now, when the experts' inputs have been dropped
        for part, error in zip(parts, errors, strict=True):
            _fill_stream_error(part, error, scale)
    return [Equations(error.stored, table) for error, table in zip(errors, features, strict=True)]


def _advance_original(
    runner: LayerRunner, index: int, layers: dict[int, nn.Module], parts: list[Streams], targets: list[_Table]
) -> float | None:
    """Take the original's streams through the layer, and return its `_output_scale`.

    Where there is none, the experts' output is what must be matched, and it is left in `targets`.
    """
    scale = _output_scale(runner, index, layers[index], parts[-1].original[-1])

    def keep(target: _Table, place: int, routed: _Routed) -> None:
        target[place] = routed.output.float()

    for part, target in zip(parts, targets, strict=True):
        if scale:
            runner.advance(layers, part.original)
        else:
            _trace(runner, index, layers[index], part.original, partial(keep, target))
    return scale


def _output_scale(runner: LayerRunner, index: int, layer: nn.Module, batch: Batch) -> float | None:
    """Return the factor by which the experts' output enters the stream, or None if it is not that simple.

    It is found by trial: the experts give nothing, and then a push as large as the stream.
    """

    def stream(push: Callable[[Tensor], Tensor]) -> Tensor:
        with intercept(runner.experts_of(layer), lambda _, hidden, *routing: push(hidden)):
            return _tokens(runner.in_pieces(partial(runner.through, {index: layer}), batch))

    still = stream(torch.zeros_like)
    architecture = runner.weights.architecture
    if still.shape[1:] != architecture.common_form("down", architecture.tensors["down"].meta(1)).shape[1:2]:
        return None
    signs = torch.randint(2, still.shape[1:], generator=torch.Generator().manual_seed(0)).to(still.device) * 2 - 1
    push = (signs * still.square().mean().sqrt()).to(runner.compute.dtype)
    moved = stream(lambda hidden: push.to(hidden.dtype).expand_as(hidden).clone()) - still
    scale = (moved / push).mean()
    return float(scale) if (moved - scale * push).norm() < _LINEAR_WITHIN * moved.norm() else None


def _trace(
    runner: LayerRunner, index: int, layer: nn.Module, batches: list[Batch], visit: Callable[[int, _Routed], None]
) -> None:
    """Take each batch through the layer, in place, and then give `visit` its place and what its experts saw."""
    pieces: list[list[Tensor]] = []
    places = iter(range(len(batches)))

    def step(batch: Batch) -> Batch:
        seen: list[Tensor] = []

        def listen(module: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
            output = run_experts(module, hidden, chosen, gates)
            seen.extend(tensor.index_select(0, batch.real) for tensor in (hidden, chosen, gates, output))
            return output

        with intercept(runner.experts_of(layer), listen):
            passed = runner.through({index: layer}, batch)
        pieces.append(seen)
        return passed

    def done(_: int) -> None:
        routed = _Routed(*(pieces[0] if len(pieces) == 1 else map(torch.cat, zip(*pieces, strict=True))))
        pieces.clear()
        visit(next(places), routed)

    runner.advance({index: layer}, batches, done, step)


def _features(
    runner: LayerRunner, index: int, layer: nn.Module, part: Streams, error: _Table, scale: float | None
) -> dict[int, tuple[Tensor, Offloaded]]:
    """Run the smaller model's layer as planned, and return the features of its `Equations`.

    With a scale, its streams are advanced. Without, they stay, and the targets in `error` become the errors.
    """
    inputs, routing = _Table(runner.offload, part), []
    batches = part.smaller if scale else list(part.smaller)

    def keep(place: int, routed: _Routed) -> None:
        target = _tokens(part.original[place]) if scale else error[place].to(runner.compute.device)
        importance = _importance(target, batches[place], part.weights)
        inputs[place] = routed.inputs
        routing.append((routed.chosen, routed.gates, importance))
        if not scale:
            error[place] = (target - routed.output.float()) * importance
            batches[place] = replace(batches[place], outputs=())

    _trace(runner, index, layer, batches, keep)
    chosen, gates, importance = map(torch.cat, zip(*routing, strict=True))
    experts, features = runner.experts_of(layer), {}
    # float16 has too little range for sums over tokens.
    dtype = torch.bfloat16 if inputs.stored.dtype == torch.bfloat16 else torch.float32
    for expert, rows, gate in routed_rows(chosen, gates, experts.num_experts):
        inner = ungated(experts, partial(inner_activation, experts, expert), inputs.stored.rows(rows), gate)
        features[expert] = rows, runner.offload.put((inner * (gate[:, None] * importance[rows])).to(dtype))
    return features


def _fill_stream_error(part: Streams, error: _Table, scale: float) -> None:
    """Fill `error` with what the smaller model's experts must add for its stream to equal the original's."""
    for place, (original, smaller) in enumerate(zip(part.original, part.smaller, strict=True)):
        target = _tokens(original)
        error[place] = (target - _tokens(smaller)) * (_importance(target, smaller, part.weights) / scale)


def _add_change(
    runner: LayerRunner, part: Streams, equations: Equations, refitted: Tensor, down: Tensor, scale: float
) -> None:
    """Add the change's effect to the smaller model's streams. They are linear in it, so no layer runs again."""
    added = equations.error  # its room, now that the fit is done
    added.get().zero_()
    for expert, (rows, stored) in equations.features.items():
        features, change = stored.get().to(rows.device), refitted[expert].float() - down[expert].float()
        added.add_to_rows(rows, features @ change.T.to(features.dtype))
    for place, batch in enumerate(part.smaller):
        importance = _importance(_tokens(part.original[place]), batch, part.weights)
        piece = added.get()[part.rows[place]].to(importance.device) * (scale / importance)
        hidden = batch.hidden
        hidden = hidden.flatten(0, 1).index_add(0, batch.real, piece.to(hidden.dtype)).view_as(hidden)
        part.smaller[place] = replace(batch, outputs=(runner.offload.put_later(hidden), *batch.outputs[1:]))
    runner.offload.wait()


def _tokens(batch: Batch) -> Tensor:
    return batch.without_padding(batch.hidden).float()


def _importance(target: Tensor, batch: Batch, weights: Tensor) -> Tensor:
    """Return each token's factor, [T, 1]. A norm follows the target, so an error counts relative to its size."""
    counts = batch.without_padding(batch.part_of(weights))[:, None]
    return counts.sqrt() / target.norm(dim=1, keepdim=True).clamp(min=1e-6)
