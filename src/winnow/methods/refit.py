"""`+refit`: adjust the survivors' down projections so that the smaller model's stream returns to the original's.

Both models run side by side, a layer at a time, so each layer also mends the errors of those before it. Where the
stream is not linear in the experts' output, as when a norm follows them, that output is fitted instead.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from winnow.architecture.expert_weights import ExpertWeights
from winnow.data.tokens import Tokens
from winnow.methods.ridge import Equations, Fit, fit_down_projections
from winnow.runtime.backends import intercept, routed_rows, run_experts
from winnow.runtime.batch import Batch, stored_streams, with_streams
from winnow.runtime.experts import inner_activation, ungated
from winnow.runtime.offload import Offloaded
from winnow.runtime.runner import LayerRunner
from winnow.saves import Saves

_CHECKING_SHARE = 1 / 8  # of the sequences; they choose the ridge strength, and the fit never sees them
_LINEAR_WITHIN = 0.05  # well above rounding in bfloat16, and well below the effect of a norm


class Weighted(NamedTuple):
    tokens: Tokens
    weights: Tensor  # [sequences], how many times each counts


@dataclass
class _Streams:
    """The same sequences in both models."""

    original: list[Batch]
    smaller: list[Batch]
    weights: Tensor  # [sequences]
    targets: list[Offloaded] = field(default_factory=list)  # per batch, the original's side of the equations


def split_sequences(sources: Sequence[tuple[Tokens, float]], most_tokens: int, seed: int) -> tuple[Weighted, Weighted]:
    """A seeded draw of sequences within the budget: those to fit on, and those to check the fit on."""
    tokens = Tokens.join([own for own, _ in sources])
    weights = torch.cat([torch.full((len(own),), float(weight)) for own, weight in sources])
    order = torch.from_numpy(np.random.RandomState(seed).permutation(len(tokens)))
    order = order[tokens.attention_mask.sum(1)[order].cumsum(0) <= most_tokens]
    checking, fitting = order.tensor_split([max(1, int(len(order) * _CHECKING_SHARE))])
    return Weighted(tokens[fitting], weights[fitting]), Weighted(tokens[checking], weights[checking])


def refit_layers(
    runner: LayerRunner,
    planned: Callable[[int], ExpertWeights],
    fitting: Weighted,
    checking: Weighted,
    saves: Saves | None = None,
) -> Iterator[tuple[int, ExpertWeights, Fit]]:
    """For each MoE layer since the last save: its index, the tensors that replace the planned ones, and its fit."""
    saves = saves or Saves()
    saved, record = runner.resume(saves)
    parts = [
        _Streams(list(runner.batches(own)), list(runner.batches(own)), weights) for own, weights in (fitting, checking)
    ]
    streams = [batches for part in parts for batches in (part.original, part.smaller)]
    restored = iter(with_streams([batch for batches in streams for batch in batches], saved, runner.offload))
    for batches in streams:
        batches[:] = islice(restored, len(batches))
    del saved, restored

    def save(reached: int, folder: Path) -> None:
        runner.save(folder, stored_streams([batch for batches in streams for batch in batches]), reached=reached)

    for index in range(record.get("reached", 0), runner.depth):
        if index in runner.weights.architecture.moe_layers:
            scale = _advance_original(runner, index, parts)
            yield index, *_refit_layer(runner, index, planned(index), parts, scale)
        else:
            _advance(runner, index, None, streams)
        saves.offer(partial(save, index + 1))


def _advance(runner: LayerRunner, index: int, weights: ExpertWeights | None, streams: list[list[Batch]]) -> None:
    layers = {index: runner.build_layer(index, weights)}
    for batches in streams:
        runner.advance(layers, batches)


def _advance_original(runner: LayerRunner, index: int, parts: list[_Streams]) -> float | None:
    """Returns the factor by which the experts' output enters the stream, or None if it is not that simple."""
    layer = runner.build_layer(index)
    scale = _output_scale(runner, index, layer, parts[-1].original[-1])
    for part in parts:
        part.targets.clear()
        for _, (*_, output) in _traced(runner, index, layer, part.original):
            if not scale:
                part.targets.append(runner.offload.put(output))
    return scale


def _output_scale(runner: LayerRunner, index: int, layer: nn.Module, batch: Batch) -> float | None:
    """Found by trial: the experts give nothing, and then a push as large as the stream."""

    def stream(push: Callable[[Tensor], Tensor]) -> Tensor:
        with intercept(runner.experts_of(layer), lambda _, hidden, *routing: push(hidden)):
            return runner.in_pieces(partial(runner.through, {index: layer}), batch).hidden[batch.mask].float()

    still = stream(torch.zeros_like)
    if still.shape[1:] != runner.weights.architecture.weights_of(layer)["down"].shape[1:2]:
        return None
    signs = torch.randint(2, still.shape[1:], generator=torch.Generator().manual_seed(0)).to(still.device) * 2 - 1
    push = (signs * still.square().mean().sqrt()).to(runner.compute.dtype)
    moved = stream(lambda hidden: push.to(hidden.dtype).expand_as(hidden).clone()) - still
    scale = (moved / push).mean()
    return float(scale) if (moved - scale * push).norm() < _LINEAR_WITHIN * moved.norm() else None


def _traced(
    runner: LayerRunner, index: int, layer: nn.Module, batches: list[Batch]
) -> Iterator[tuple[int, list[Tensor]]]:
    """Take each batch through the layer. Yields its place, and its real tokens' inputs, ids, gates and output."""
    pieces: list[list[Tensor]] = []

    def step(batch: Batch) -> Batch:
        seen: list[Tensor] = []

        def listen(module: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
            output = run_experts(module, hidden, chosen, gates)
            seen.extend(tensor[batch.mask.flatten()] for tensor in (hidden, chosen, gates, output))
            return output

        with intercept(runner.experts_of(layer), listen):
            passed = runner.through({index: layer}, batch)
        pieces.append(seen)
        return passed

    for place in range(len(batches)):
        runner.advance({index: layer}, passed := [batches[place]], step=step)
        batches[place] = passed[0]
        yield place, [torch.cat(own) for own in zip(*pieces, strict=True)]
        pieces.clear()


def _refit_layer(
    runner: LayerRunner, index: int, weights: ExpertWeights, parts: list[_Streams], scale: float | None
) -> tuple[ExpertWeights, Fit]:
    """Also takes the smaller model's streams through the refitted layer."""
    before = [] if scale else [list(part.smaller) for part in parts]
    layer = runner.build_layer(index, weights)
    equations = [_state_equations(runner, index, layer, part, scale) for part in parts]
    del layer
    down = weights["down"].to(runner.compute.device)
    fit = fit_down_projections(down, equations[0], equations[1], runner.offload)
    if fit.change is None:
        return {}, fit
    refitted = runner.weights.rounded(index, "down", (down + fit.change).to(down.dtype))
    if scale:
        for part, own in zip(parts, equations, strict=True):
            _add_change(runner, part, own, refitted, down, scale)
    else:
        _advance(runner, index, weights | {"down": refitted}, before)
        for part, batches in zip(parts, before, strict=True):
            part.smaller[:] = batches
    return {"down": refitted}, fit


def _state_equations(
    runner: LayerRunner, index: int, layer: nn.Module, part: _Streams, scale: float | None
) -> Equations:
    """Run the smaller model's layer as planned, and state what its experts would have to add."""
    offload, device = runner.offload, runner.compute.device
    pieces: dict[str, list[Any]] = defaultdict(list)
    for place, (inputs, chosen, gates, output) in _traced(runner, index, layer, part.smaller):
        if scale:
            target, reached = _tokens(part.original[place]), _tokens(part.smaller[place])
        else:
            target, reached = part.targets[place].get().to(device).float(), output.float()
        importance = _importance(target, part.smaller[place], part.weights)
        pieces["error"].append(offload.put((target - reached) * (importance / (scale or 1))))
        pieces["inputs"].append(offload.put(inputs))
        pieces["routing"].append((chosen, gates, importance))
    error, held_inputs = (offload.join(pieces.pop(name), device) for name in ("error", "inputs"))
    chosen, gates, importance = (torch.cat(own) for own in zip(*pieces["routing"], strict=True))

    experts, features = runner.experts_of(layer), {}
    # float16 has too little range for sums over tokens.
    dtype = torch.bfloat16 if held_inputs.dtype == torch.bfloat16 else torch.float32
    for expert, rows, gate in routed_rows(chosen, gates, experts.num_experts):
        inner = ungated(experts, partial(inner_activation, experts, expert), held_inputs.rows(rows), gate)
        features[expert] = rows, offload.put((inner * (gate[:, None] * importance[rows])).to(dtype))
    return Equations(error, features)


def _add_change(
    runner: LayerRunner, part: _Streams, equations: Equations, refitted: Tensor, down: Tensor, scale: float
) -> None:
    """The stream is linear in the change, so the layer need not run again."""
    added = equations.error  # its room, now that the fit is done
    added.get().zero_()
    for expert, (rows, held) in equations.features.items():
        features, change = held.get().to(rows.device), refitted[expert].float() - down[expert].float()
        added.add_to_rows(rows, features @ change.T.to(features.dtype))
    end = 0
    for place, batch in enumerate(part.smaller):
        importance = _importance(_tokens(part.original[place]), batch, part.weights)
        start, end = end, end + len(importance)
        piece = added.get()[start:end].to(importance.device) * (scale / importance)
        hidden = batch.hidden.index_put((batch.mask,), piece.to(batch.hidden.dtype), accumulate=True)
        part.smaller[place] = replace(batch, outputs=(runner.offload.put(hidden), *batch.outputs[1:]))


def _tokens(batch: Batch) -> Tensor:
    return batch.hidden[batch.mask].float()


def _importance(target: Tensor, batch: Batch, weights: Tensor) -> Tensor:
    """[T, 1]. Whatever reads the target does so through a norm, so an error counts relative to its size."""
    own = weights[batch.first : batch.first + len(batch.ids), None].to(target.device).expand_as(batch.mask)
    return own[batch.mask, None].sqrt() / target.norm(dim=1, keepdim=True).clamp(min=1e-6)
