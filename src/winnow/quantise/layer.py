"""Quantise the matrices of each decoder layer: plainly, or by GPTQ as the calibration data sweeps through."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from winnow.engine.compute import Compute
from winnow.engine.runner import LayerRunner
from winnow.engine.sweep import Step, sweep
from winnow.errors import WinnowError
from winnow.model.architecture.split import ROW_PARALLEL
from winnow.model.checkpoint.weights import Weights
from winnow.model.codecs.grid import Rounded
from winnow.prune.methods.calibration import Weighted
from winnow.prune.refit.layers import LayerRefit
from winnow.quantise.gptq import gptq, round_to_nearest
from winnow.quantise.hessians import gather_inputs
from winnow.quantise.matrix import Matrix
from winnow.quantise.memory import expert_batches, gptq_budget
from winnow.store.saves import Saves

Packed = dict[str, Tensor]  # by stored name, in host memory


def round_layer(weights: Weights, matrices: Sequence[Matrix], index: int, compute: Compute) -> Packed:
    """Return a layer's matrices, rounded without data. Its dense matrices must share no global scale."""
    packed, device = Packed(), compute.device
    for matrix in matrices:
        for experts in expert_batches(weights.layout, compute.machine) if matrix.is_routed else [range(1)]:
            if matrix.is_routed:
                values = weights.loaded(index, matrix.source, device, torch.float32, only=experts)
            else:
                values = weights.read(matrix.source, device, torch.float32)[None]
            scales = matrix.codec.global_scales(_largest(matrix, values))
            rounded = round_to_nearest(matrix.codec, values * (matrix.factor * scales[:, None, None]))
            packed |= _packed(matrix, experts, rounded, scales)
    return packed


def fit_layer(
    step: Step, matrices: Sequence[Matrix], weights: Sequence[Tensor], before_down: Callable[[], object] | None = None
) -> Packed:
    """Return the matrices of a step's layer, rounded by GPTQ, and leave their rounded values in the layer.

    `weights` is as in `gather_inputs`.
    `before_down` may change the experts' down projections, when all else has been rounded.
    """
    runner, layer, packed = step.runner, step.layer, Packed()
    dense = {matrix.path.removesuffix(".weight"): matrix for matrix in matrices if not matrix.is_routed}
    hessians, routed = gather_inputs(step, dense, weights)
    largest = _largest_of_fused(layer, list(dense.values()))
    for path, matrix in dense.items():
        hessian = hessians.pop(path).estimate()[None] if path in hessians else None
        packed |= _fit(matrix, range(1), layer.get_parameter(matrix.path)[None], hessian, largest[matrix])
    for matrix in (matrix for matrix in matrices if matrix.is_routed):
        assert routed
        if matrix.source == "down" and before_down:
            before_down()
        for experts in expert_batches(runner.weights.layout, runner.compute.machine):
            estimates = routed.estimates(runner.experts_of(layer), experts, matrix.shape[1], matrix.source == "down")
            values = layer.get_parameter(matrix.path)[experts.start : experts.stop]
            packed |= _fit(matrix, experts, values, estimates, _largest(matrix, values))
    return packed


def _largest(matrix: Matrix, values: Tensor) -> Tensor:
    """Return the size of the largest weight in each of [B, R, C], once multiplied by the matrix's factor."""
    largest = values.abs().amax((1, 2)).float() * abs(matrix.factor)
    if not largest.isfinite().all():
        name = matrix.modules[0].replace(".experts.0.", ".experts.*.")
        raise WinnowError(f"{name} holds NaN or infinity, so it can't be quantised. The weights are damaged.")
    return largest


def _largest_of_fused(layer: nn.Module, matrices: list[Matrix]) -> dict[Matrix, Tensor]:
    """Return one largest weight for all of a block's input projections, to which vLLM may give one global scale."""
    fused: dict[str, list[Matrix]] = {}
    for matrix in matrices:
        block = matrix.path if ROW_PARALLEL.fullmatch(matrix.path) else matrix.path.rsplit(".", 2)[0]
        fused.setdefault(block, []).append(matrix)
    largest: dict[Matrix, Tensor] = {}
    for members in fused.values():
        each = [_largest(matrix, layer.get_parameter(matrix.path)[None]) for matrix in members]
        largest |= dict.fromkeys(members, torch.stack(each).amax(0))
    return largest


def _fit(matrix: Matrix, experts: range, values: Tensor, hessians: Tensor | None, largest: Tensor) -> Packed:
    """Round the values [B, R, C] in place, and return them packed."""
    scales = matrix.codec.global_scales(largest)
    factors = matrix.factor * scales[:, None, None]
    scaled = values.float() * factors
    rounded = round_to_nearest(matrix.codec, scaled) if hessians is None else gptq(matrix.codec, scaled, hessians)
    values.copy_(rounded.values().div_(factors))
    return _packed(matrix, experts, rounded, scales)


def _packed(matrix: Matrix, experts: range, rounded: Rounded, global_scales: Tensor) -> Packed:
    """Pack the whole batch on its device, and copy each kind of tensor to the host once."""
    modules = [module for expert in experts for module in matrix.modules_of(expert)]
    codes, steps = (tensor.reshape(len(modules), matrix.shape[0], -1) for tensor in rounded)
    scales = global_scales[:, None].expand(-1, len(matrix.modules)).flatten()
    stacks = matrix.codec.encode(Rounded(codes, steps), scales)
    return {
        f"{module}.{leaf}": tensor
        for leaf, stack in stacks.items()
        for module, tensor in zip(modules, stack.contiguous().cpu(), strict=True)
    }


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
