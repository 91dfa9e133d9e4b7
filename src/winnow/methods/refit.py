"""`+refit`: adjust the survivors' down projections so that the smaller model's stream returns to the original's.

Both models run side by side, a layer at a time, so each layer also mends the errors of those before it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from winnow.data.tokens import Tokens
from winnow.methods.ridge import Equations, Fit, fit_down_projections
from winnow.models.experts import inner_activation
from winnow.models.runner import Batch, LayerRunner
from winnow.models.seam import intercept, routed_rows, run_experts
from winnow.models.weights import ExpertWeights

_CHECKING_SHARE = 1 / 8  # of the sequences; they choose the ridge strength, and the fit never sees them


@dataclass
class _Streams:
    """The same sequences in both models."""

    original: list[Batch]
    smaller: list[Batch]


def split_sequences(tokens: Tokens, most_tokens: int, seed: int) -> tuple[Tokens, Tokens]:
    """A seeded draw of sequences within the budget: those to fit on, and those to check the fit on."""
    order = torch.from_numpy(np.random.RandomState(seed).permutation(len(tokens)))
    order = order[tokens.attention_mask.sum(1)[order].cumsum(0) <= most_tokens]
    checking = max(1, int(len(order) * _CHECKING_SHARE))
    return tokens[order[checking:]], tokens[order[:checking]]


def refit_layers(
    runner: LayerRunner, planned: Callable[[int], ExpertWeights], fitting: Tokens, checking: Tokens
) -> Iterator[tuple[int, ExpertWeights, Fit]]:
    """For each MoE layer: its index, the tensors that replace the planned ones, and how the fit went."""
    layout = runner.weights.layout
    parts = [_Streams(batches, batches) for batches in map(runner.embed, (fitting, checking))]
    for index in range(runner.depth):
        layer = runner.build_layer(index)
        for part in parts:
            part.original = [batch.through(index, layer) for batch in part.original]
            runner.check_finite(index, part.original)
        if index not in layout.moe_layers:
            for part in parts:
                part.smaller = [batch.through(index, layer) for batch in part.smaller]
            continue
        yield index, *_refit_layer(runner, index, planned(index), parts)


def _refit_layer(
    runner: LayerRunner, index: int, weights: ExpertWeights, parts: list[_Streams]
) -> tuple[ExpertWeights, Fit]:
    """Also takes the smaller model's streams through the refitted layer."""
    layer = runner.build_layer(index, weights)
    equations = [_advance(runner, index, layer, part) for part in parts]
    down = weights["down"].to(runner.compute.device)
    fit = fit_down_projections(down, *equations)
    if fit.change is None:
        return {}, fit
    refitted = (down + fit.change).to(down.dtype)
    stored_change = refitted.float() - down.float()  # after rounding
    for part, own in zip(parts, equations, strict=True):
        _add_change(part, own, stored_change, runner.weights.layout.output_scale)
    return {"down": refitted}, fit


def _advance(runner: LayerRunner, index: int, layer: nn.Module, part: _Streams) -> Equations:
    """Run the smaller model's layer as planned, and state what its experts would have to add."""
    experts, calls = runner.experts_of(layer), []

    def listen(module: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        calls.append((hidden, chosen, gates))
        return run_experts(module, hidden, chosen, gates)

    with intercept(experts, listen):
        part.smaller = [batch.through(index, layer) for batch in part.smaller]
    runner.check_finite(index, part.smaller)
    real = torch.cat([batch.mask.flatten() for batch in part.smaller])
    inputs, chosen, gates = (torch.cat(pieces)[real] for pieces in zip(*calls, strict=True))
    calls.clear()
    importance = _importance(part)
    error = _tokens(part.original).sub_(_tokens(part.smaller)) * (importance / runner.weights.layout.output_scale)
    # float16 has too little range for sums over tokens.
    dtype = torch.bfloat16 if inputs.dtype == torch.bfloat16 else torch.float32
    features = {
        expert: (rows, (inner_activation(experts, expert, inputs[rows]) * gate[:, None]).to(dtype))
        for expert, rows, gate in routed_rows(chosen, gates * importance, len(experts.down_proj))
    }
    return Equations(error, features)


def _add_change(part: _Streams, equations: Equations, change: Tensor, output_scale: float) -> None:
    """The layer's output is linear in the change, so the layer need not run again."""
    added = torch.zeros_like(equations.error)
    for expert, (rows, features) in equations.features.items():
        added.index_add_(0, rows, (features @ change[expert].T.to(features.dtype)).float())
    added *= output_scale / _importance(part)
    pieces = added.split([int(batch.mask.sum()) for batch in part.smaller])
    part.smaller = [
        replace(batch, hidden=batch.hidden.index_put((batch.mask,), piece.to(batch.hidden.dtype), accumulate=True))
        for batch, piece in zip(part.smaller, pieces, strict=True)
    ]


def _tokens(batches: list[Batch]) -> Tensor:
    return torch.cat([batch.hidden[batch.mask] for batch in batches]).float()


def _importance(part: _Streams) -> Tensor:
    """[T, 1]. Later layers read the stream through a norm, so an error counts relative to the stream's size."""
    return 1 / _tokens(part.original).norm(dim=1, keepdim=True).clamp(min=1e-6)
