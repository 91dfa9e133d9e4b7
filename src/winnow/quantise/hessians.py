"""Gather XᵀX of the inputs of a layer's matrices, which is what GPTQ needs of the calibration data.

Letters: T tokens, K experts per token, D stream width, C a matrix's columns.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from winnow.engine.backends import intercept, routed_rows
from winnow.engine.batch import Batch
from winnow.engine.offload import Offloaded
from winnow.engine.quantise_memory import GATHERED_ROWS
from winnow.engine.runner import LayerRunner

Calibration = Sequence[tuple[list[Batch], Tensor]]  # streams, with how many times each of their sequences counts

_PRIOR_ROWS = 0.25  # per column: an estimate from this many rows counts as much as the prior
_EXPERTS = "experts"


@dataclass(frozen=True)
class Hessian:
    """Holds Σ w x xᵀ over some rows x with weights w, and Σ w and Σ w², which tell how far to trust it."""

    products: Tensor  # [C, C]
    sums: Tensor  # [2]

    @staticmethod
    def empty(columns: int, device: torch.device) -> "Hessian":
        return Hessian(torch.zeros(columns, columns, device=device), torch.zeros(2, device=device))

    def add(self, rows: Tensor, weights: Tensor) -> None:
        scaled = rows.float() * weights.sqrt()[:, None]
        self.products.addmm_(scaled.T, scaled)
        self.sums.add_(torch.stack([weights.sum(), weights.square().sum()]))

    def estimate(self, prior: Tensor | None = None) -> Tensor:
        """Return the matrix, moved towards the prior by as much as it lacks rows. The default prior is diagonal."""
        columns, mine = len(self.products), _with_unit_mean(self.products)
        prior = torch.diag((mine.diagonal() + 1) / 2) if prior is None else _with_unit_mean(prior)
        rows = self.sums[0].square() / self.sums[1].clamp(min=1e-30)
        return prior.lerp(mine, rows / (rows + _PRIOR_ROWS * columns))


@dataclass(frozen=True)
class RoutedInputs:
    """Holds the inputs of a layer's experts. Every expert's XᵀX at once would be larger than the layer."""

    inputs: Offloaded  # [T, D]
    pooled: Tensor  # XᵀX of all experts together
    by_expert: dict[int, tuple[Tensor, Tensor]]  # its rows, and their weights times their squared gates

    def hessian(self, expert: int, columns: int, features: Callable[[Tensor], Tensor] = lambda rows: rows) -> Hessian:
        """Return XᵀX of the `features` of the expert's inputs."""
        hessian = Hessian.empty(columns, self.pooled.device)
        if expert in self.by_expert:
            for rows, weights in zip(*(part.split(GATHERED_ROWS) for part in self.by_expert[expert]), strict=True):
                hessian.add(features(self.inputs.rows(rows)), weights)
        return hessian


def gather_inputs(
    runner: LayerRunner, index: int, layer: nn.Module, paths: Sequence[str], calibration: Calibration
) -> tuple[dict[str, Hessian], RoutedInputs | None]:
    """Return XᵀX for the linear modules at `paths` that ran, and the experts' inputs. The streams stay as they are."""
    collector = _Collector(runner, index, layer, paths, calibration)
    for batches, weights in calibration:
        for batch in batches:
            # Nothing is added up until the step has passed, since it is run again if memory runs out.
            runner.advance({index: layer}, [batch], step=partial(collector.step, weights))
            collector.add_pieces()
    return collector.hessians, collector.routed_inputs()


class _Collector:
    def __init__(
        self, runner: LayerRunner, index: int, layer: nn.Module, paths: Sequence[str], calibration: Calibration
    ) -> None:
        self._runner, self._index, self._layer, self._paths = runner, index, layer, paths
        self._tokens = sum(len(batch.real) for batches, _ in calibration for batch in batches)
        self._pieces: list[tuple[dict[str, Tensor], list[Tensor], Tensor, Tensor]] = []
        self._inputs: Offloaded | None = None
        self._routing: list[tuple[Tensor, Tensor]] = []
        self.hessians: dict[str, Hessian] = {}

    def step(self, weights: Tensor, batch: Batch) -> Batch:
        seen: dict[str, Tensor] = {}
        routing: list[Tensor] = []

        def listen(_: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
            seen[_EXPERTS] = hidden
            routing.extend((chosen, gates))
            return torch.zeros_like(hidden)  # no matrix of this layer reads it

        def keep(path: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            seen[path] = arguments[0]

        with ExitStack() as stack:
            for path in self._paths:
                stack.enter_context(self._layer.get_submodule(path).register_forward_pre_hook(partial(keep, path)))
            if self._index in self._runner.weights.architecture.moe_layers:
                stack.enter_context(intercept(self._runner.experts_of(self._layer), listen))
            passed = self._runner.through({self._index: self._layer}, batch)
        counts = batch.part_of(weights)
        # A norm follows, so an error counts relative to the size of the stream.
        sizes = passed.hidden.flatten(2).float().square().mean(2)
        relative = torch.where(batch.mask, counts / sizes.clamp(min=1e-12), 0)
        self._pieces.append((seen, routing, batch.real, torch.stack([counts, relative]).flatten(1)))
        return passed

    def add_pieces(self) -> None:
        for seen, routing, real, weights in self._pieces:
            counts, relative = weights[:, real]
            if routing:
                self._add_routed(seen.pop(_EXPERTS)[real], routing[0][real], routing[1][real].float(), relative)
            first_reader: dict[int, str] = {}  # queries, keys and values read one tensor, and so share a matrix
            for path, inputs in seen.items():
                if inputs[..., 0].numel() != weights.shape[1]:  # no row for each token, so it is rounded without data
                    continue
                if (first := first_reader.setdefault(id(inputs), path)) != path:
                    self.hessians[path] = self.hessians[first]
                else:
                    self._hessian(path, inputs).add(inputs.flatten(0, -2)[real], counts)
        self._pieces.clear()

    def routed_inputs(self) -> RoutedInputs | None:
        if self._inputs is None:
            return None
        chosen, weights = map(torch.cat, zip(*self._routing, strict=True))
        by_expert = routed_rows(chosen, weights, self._runner.weights.architecture.experts)
        pooled = self.hessians.pop(_EXPERTS).estimate()
        return RoutedInputs(self._inputs, pooled, {expert: (rows, weight) for expert, rows, weight in by_expert})

    def _add_routed(self, inputs: Tensor, chosen: Tensor, gates: Tensor, relative: Tensor) -> None:
        if self._inputs is None:
            self._inputs = self._runner.offload.zeros((self._tokens, inputs.shape[1]), inputs.dtype)
        start, weights = sum(len(earlier) for earlier, _ in self._routing), gates.square() * relative[:, None]
        self._inputs.get()[start : start + len(inputs)].copy_(inputs)
        self._routing.append((chosen, weights))
        self._hessian(_EXPERTS, inputs).add(inputs, weights.sum(1))

    def _hessian(self, path: str, inputs: Tensor) -> Hessian:
        if path not in self.hessians:
            self.hessians[path] = Hessian.empty(inputs.shape[-1], inputs.device)
        return self.hessians[path]


def _with_unit_mean(matrix: Tensor) -> Tensor:
    return matrix / matrix.diagonal().mean().clamp(min=1e-30)
