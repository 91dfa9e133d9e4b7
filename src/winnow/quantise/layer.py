"""Round a decoder layer's matrices to their grid codecs, and pack them: plainly, or by GPTQ."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from winnow.engine.compute import Compute
from winnow.engine.sweep import Step
from winnow.errors import WinnowError
from winnow.model.architecture.split import ROW_PARALLEL
from winnow.model.checkpoint.weights import Weights
from winnow.model.codecs.grid import Rounded
from winnow.quantise.gptq import gptq, round_to_nearest
from winnow.quantise.hessians import Hessian
from winnow.quantise.matrix import Matrix
from winnow.quantise.memory import expert_batches

Packed = dict[str, list[Tensor]]  # the pieces of each stored tensor, in their order and in host memory


def round_layer(weights: Weights, matrices: Sequence[Matrix], index: int, compute: Compute) -> Packed:
    """Return a layer's matrices, rounded without data. Its dense matrices must share no global scale."""
    packed = Packed()
    for matrix in matrices:
        for experts, values in _pieces(weights, matrix, index, compute):
            scales = matrix.codec.global_scales(_largest(matrix, values))
            rounded = round_to_nearest(matrix.codec, values * (matrix.factor * scales[:, None, None]))
            _pack(packed, matrix, experts, rounded, scales)
    return packed


def _pieces(weights: Weights, matrix: Matrix, index: int, compute: Compute) -> Iterator[tuple[range, Tensor]]:
    """Yield a matrix's values in float32: some experts at a time, or some rows of one as large as the embeddings."""
    if matrix.is_routed:
        for experts in expert_batches(weights.layout, compute.machine):
            yield experts, weights.loaded(index, matrix.source, compute.device, torch.float32, only=experts)
    elif matrix.is_whole:
        for rows in weights.read(matrix.source).split(weights.layout.width):
            yield range(1), rows.to(compute.device, torch.float32)[None]
    else:
        yield range(1), weights.read(matrix.source, compute.device, torch.float32)[None]


class GridRounder:
    """Is the `LayerRounder` for matrices with grid codecs. It gathers their stored tensors in `packed`."""

    def __init__(self, matrices: Mapping[int, Sequence[Matrix]], step: Step) -> None:
        self._layer, self.packed, mine = step.layer, Packed(), matrices.get(step.index, ())
        self.dense_paths = {matrix.path.removesuffix(".weight"): matrix for matrix in mine if not matrix.is_routed}
        self.expert_roles = {matrix.source: matrix for matrix in mine if matrix.is_routed}

    def round_dense(self, hessians: Mapping[str, Hessian]) -> None:
        largest = _largest_of_fused(self._layer, list(self.dense_paths.values()))
        for path, matrix in self.dense_paths.items():
            values = self._layer.get_parameter(matrix.path)[None]
            hessian = hessians[path].estimate()[None] if path in hessians else None
            self._round(matrix, range(1), values, values.float(), hessian, largest[matrix])

    def round_experts(self, role: str, experts: range, values: Tensor, hessians: Tensor, change: Tensor | None) -> None:
        matrix, wanted = self.expert_roles[role], values.float() if change is None else change.add_(values)
        self._round(matrix, experts, values, wanted, hessians, _largest(matrix, wanted))

    def _round(
        self, matrix: Matrix, experts: range, values: Tensor, wanted: Tensor, hessians: Tensor | None, largest: Tensor
    ) -> None:
        """Round `wanted` [B, R, C] into `values`. The first may be overwritten."""
        scales = matrix.codec.global_scales(largest)
        scaled = wanted.mul_(factors := matrix.factor * scales[:, None, None])
        rounded = round_to_nearest(matrix.codec, scaled) if hessians is None else gptq(matrix.codec, scaled, hessians)
        values.copy_(rounded.values().div_(factors))
        _pack(self.packed, matrix, experts, rounded, scales)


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


def _pack(packed: Packed, matrix: Matrix, experts: range, rounded: Rounded, global_scales: Tensor) -> None:
    """Pack the whole batch on its device, and copy each kind of tensor to the host once."""
    modules = [module for expert in experts for module in matrix.modules_of(expert)]
    by_module = Rounded(*(part.reshape(len(modules), -1, part.shape[2]) for part in rounded if part is not None))
    scales = global_scales[:, None].expand(-1, len(matrix.modules)).flatten()
    for leaf, stack in matrix.codec.encode(by_module, scales).items():
        for module, tensor in zip(modules, stack.contiguous().cpu(), strict=True):
            packed.setdefault(f"{module}.{leaf}", []).append(tensor)
