"""Gather XᵀX of the inputs of a layer's matrices, which is what GPTQ needs of the calibration data.

Letters: T tokens, K experts per token, D stream width, C a matrix's columns.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from winnow.engine.backends import routed_rows
from winnow.engine.batch import Batch
from winnow.engine.experts import inner_activation
from winnow.engine.offload import Offloaded, Table
from winnow.engine.sweep import Step
from winnow.quantise.inputs import collecting
from winnow.quantise.memory import GATHERED_ROWS

# Per column: an estimate from this many rows counts as much as the prior. With under one, feedback left Granite's down
# projections worse on other rows than no feedback did.
_PRIOR_ROWS = 3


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

    def estimates(self, module: nn.Module, experts: range, columns: int, is_down: bool) -> Tensor:
        """Return the estimates [B, C, C] for those experts' down projections, or else for their gate and up."""
        if not is_down:
            return torch.stack([self.hessian(expert, columns).estimate(self.pooled) for expert in experts])
        # The experts' neurons are unrelated, so there is no pooled matrix for these.
        inner = (self.hessian(expert, columns, partial(inner_activation, module, expert)) for expert in experts)
        return torch.stack([hessian.estimate() for hessian in inner])


def gather_inputs(
    step: Step, paths: Collection[str], weights: Sequence[Tensor]
) -> tuple[dict[str, Hessian], RoutedInputs | None]:
    """Return XᵀX for the linear modules at `paths` that ran, and the experts' inputs. The streams stay as they are.

    `weights` says how many times each token counts: [sequences, length], for each source.
    """
    architecture, sums = step.runner.weights.architecture, _Sums(step, weights)

    @contextmanager
    def watch(batch: Batch) -> Iterator[_Rows]:
        with collecting(step, batch, rows := _Rows(), lambda _, path, __: path in paths):
            yield rows

    step.advance(watch, sums.add, is_rehearsal=True)
    prefix = f"{architecture.stack}.{step.index}."
    hessians = {name.removeprefix(prefix): hessian for name, hessian in sums.hessians.items()}
    if not sums.routing:
        return hessians, None
    chosen, gates = map(torch.cat, zip(*sums.routing, strict=True))
    by_expert = {expert: (rows, gate) for expert, rows, gate in routed_rows(chosen, gates, architecture.experts)}
    return hessians, RoutedInputs(sums.inputs.stored, hessians.pop(architecture.experts_path).estimate(), by_expert)


@dataclass
class _Rows:
    """Holds the inputs as they are, since their weights depend on the layer's output."""

    matrices: dict[str, Tensor] = field(default_factory=dict)
    experts: dict[str, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)

    def dense(self, name: str, inputs: Tensor) -> None:
        self.matrices[name] = inputs

    def routed(self, name: str, experts: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        self.experts[name] = hidden, chosen, gates
        return torch.zeros_like(hidden)  # no matrix of this layer reads it


class _Sums:
    def __init__(self, step: Step, weights: Sequence[Tensor]) -> None:
        self._weights = weights
        self.hessians: dict[str, Hessian] = {}
        self.inputs = Table(step.runner.offload, sum(len(batch.real) for batch in step.batches))
        self.routing: list[tuple[Tensor, Tensor]] = []

    def add(self, passed: Batch, rows: _Rows) -> None:
        real, counts = passed.real, passed.without_padding(passed.part_of(self._weights[passed.source]))
        for name, routed in rows.experts.items():
            inputs, chosen, gates = (tensor[real] for tensor in routed)
            # A norm follows, so an error counts relative to the size of the stream.
            sizes = passed.without_padding(passed.hidden.flatten(2).float().square().mean(2))
            weights = gates.float().square() * (counts / sizes.clamp(min=1e-12))[:, None]
            self.inputs.append(inputs)
            self.routing.append((chosen, weights))
            self._hessian(name, inputs).add(inputs, weights.sum(1))
        first_reader: dict[int, str] = {}  # queries, keys and values read one tensor, and so share a matrix
        for name, inputs in rows.matrices.items():
            if (first := first_reader.setdefault(id(inputs), name)) != name:
                self.hessians[name] = self.hessians[first]
            else:
                self._hessian(name, inputs).add(inputs.flatten(0, -2)[real], counts)

    def _hessian(self, name: str, inputs: Tensor) -> Hessian:
        if name not in self.hessians:
            self.hessians[name] = Hessian.empty(inputs.shape[-1], inputs.device)
        return self.hessians[name]


def _with_unit_mean(matrix: Tensor) -> Tensor:
    return matrix / matrix.diagonal().mean().clamp(min=1e-30)
