"""Quantise the matrices of one decoder layer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from winnow.errors import WinnowError
from winnow.formats.weights import Weights
from winnow.quantise.gptq import Rounded, gptq, round_to_nearest
from winnow.quantise.hessians import Calibration, RoutedInputs, gather_inputs
from winnow.quantise.schemes import NVFP4, Scheme
from winnow.quantise.targets import Matrix, Targets
from winnow.runtime.experts import inner_activation
from winnow.runtime.quantise_memory import experts_at_once
from winnow.runtime.runner import LayerRunner

Packed = dict[str, Tensor]  # by stored name, in host memory


def round_layer(weights: Weights, targets: Targets, index: int, device: torch.device) -> Packed:
    """Return a layer's matrices, rounded without data. Its dense matrices must need no global scale."""
    packed = Packed()
    for matrix in targets.matrices[index]:
        for experts in _batches(weights) if matrix.is_routed else [range(1)]:
            if matrix.is_routed:
                values = weights.loaded(index, matrix.source, device, torch.float32, only=experts)
            else:
                values = weights.read(matrix.source, device, torch.float32)[None]
            rounded = round_to_nearest(targets.scheme, _scaled(matrix, values))
            packed |= _packed(targets.scheme, matrix, experts, rounded)
    return packed


def fit_layer(
    runner: LayerRunner,
    targets: Targets,
    index: int,
    layer: nn.Module,
    calibration: Calibration,
    before_down: Callable[[], object] | None = None,
) -> Packed:
    """Return a layer's matrices, rounded by GPTQ, and leave their rounded values in the layer.

    `before_down` may change the experts' down projections, when all else has been rounded.
    """
    matrices, packed = targets.matrices.get(index, []), Packed()
    dense = {matrix.path.removesuffix(".weight"): matrix for matrix in matrices if not matrix.is_routed}
    hessians, routed = gather_inputs(runner, index, layer, list(dense), calibration)
    scheme = _dense_scheme(targets.scheme, layer, list(dense.values()))
    for path, matrix in dense.items():
        hessian = hessians.pop(path).estimate()[None] if path in hessians else None
        packed |= _fit(scheme, matrix, range(1), layer.get_parameter(matrix.path)[None], hessian)
    for matrix in (matrix for matrix in matrices if matrix.is_routed):
        assert routed
        if matrix.source == "down" and before_down:
            before_down()
        for experts in _batches(runner.weights):
            estimates = torch.stack([_estimate(runner.experts_of(layer), routed, matrix, e) for e in experts])
            values = layer.get_parameter(matrix.path)[experts.start : experts.stop]
            # Their global scale stays 1, since transformers does not apply it to experts.
            packed |= _fit(targets.scheme, matrix, experts, values, estimates)
    return packed


def _batches(weights: Weights) -> Iterator[range]:
    count, step = weights.layout.experts, experts_at_once(weights.layout)
    return (range(start, min(start + step, count)) for start in range(0, count, step))


def _estimate(experts: nn.Module, routed: RoutedInputs, matrix: Matrix, expert: int) -> Tensor:
    if matrix.source == "gate_up":
        return routed.hessian(expert, matrix.shape[1]).estimate(routed.pooled)
    # The experts' neurons are unrelated, so there is no pooled matrix for these.
    return routed.hessian(expert, matrix.shape[1], partial(inner_activation, experts, expert)).estimate()


def _dense_scheme(scheme: Scheme, layer: nn.Module, matrices: list[Matrix]) -> Scheme:
    """Give all dense matrices one global scale. vLLM fuses some, such as q, k and v, and has one for each fusion."""
    if not isinstance(scheme, NVFP4) or not matrices:
        return scheme
    largest = max(float(_scaled(matrix, layer.get_parameter(matrix.path)).abs().max()) for matrix in matrices)
    return replace(scheme, global_scale=scheme.global_scale_for(largest))


def _scaled(matrix: Matrix, values: Tensor) -> Tensor:
    if not torch.stack(values.aminmax()).isfinite().all():
        name = matrix.modules[0].replace(".experts.0.", ".experts.*.")
        raise WinnowError(f"{name} holds NaN or infinity, so it can't be quantised. The weights are damaged.")
    return values.float() * matrix.factor


def _fit(scheme: Scheme, matrix: Matrix, experts: range, values: Tensor, hessians: Tensor | None) -> Packed:
    """Round the values [B, R, C] in place, and return them packed."""
    scaled = _scaled(matrix, values)
    rounded = round_to_nearest(scheme, scaled) if hessians is None else gptq(scheme, scaled, hessians)
    values.copy_(rounded.values().div_(matrix.factor))
    return _packed(scheme, matrix, experts, rounded)


def _packed(scheme: Scheme, matrix: Matrix, experts: range, rounded: Rounded) -> Packed:
    packed, parts = Packed(), len(matrix.modules)
    for expert, codes, steps in zip(experts, *rounded, strict=True):
        for module, *part in zip(matrix.modules_of(expert), codes.chunk(parts), steps.chunk(parts), strict=True):
            packed |= {f"{module}.{leaf}": tensor.cpu() for leaf, tensor in scheme.pack(*part).items()}
    return packed
