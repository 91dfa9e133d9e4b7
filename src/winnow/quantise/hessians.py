"""Gather XᵀX of the inputs of a layer's matrices, which is what GPTQ needs of the calibration data.

Letters: T tokens, K experts per token, D stream width, B experts, C a matrix's columns.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from winnow.engine.batch import Batch
from winnow.engine.experts import inner_activations, ungated
from winnow.engine.offload import Offloaded, Table
from winnow.engine.sweep import Step
from winnow.quantise.inputs import collecting
from winnow.quantise.memory import gathered_rows

# Per column: an estimate from this many rows counts as much as the prior. With under one, feedback left Granite's down
# projections worse on other rows than no feedback did.
_PRIOR_ROWS = 3
_MOST_SIZE = 16  # so four times the norm, as in `reconstruct`


@dataclass(frozen=True)
class Hessian:
    """Holds Σ w x xᵀ over some rows x with weights w, and Σ w and Σ w², which tell how far to trust it.

    Where the rows have targets y, it also holds Σ w x yᵀ. It may hold a batch of all these, along a first axis.
    """

    products: Tensor  # [C, C]
    sums: Tensor  # [2]
    pulls: Tensor  # [C, D]

    @staticmethod
    def empty(columns: int, device: torch.device, *batch: int, target_width: int = 0) -> "Hessian":
        shapes = (columns, columns), (2,), (columns, target_width)
        return Hessian(*(torch.zeros(*batch, *shape, device=device) for shape in shapes))

    def add(self, rows: Tensor, weights: Tensor, targets: Tensor | None = None) -> None:
        """Add rows [T, C] with their weights [T], or a batch of those to the first matrices of a batch."""
        roots, first = weights.sqrt()[..., None], slice(len(rows) if rows.ndim == 3 else None)
        scaled, add_product = rows.float() * roots, Tensor.baddbmm_ if rows.ndim == 3 else Tensor.addmm_
        add_product(self.products[first], scaled.mT, scaled)
        if targets is not None:
            add_product(self.pulls[first], scaled.mT, targets * roots)
        self.sums[first] += torch.stack([weights.sum(-1), weights.square().sum(-1)], -1)

    def estimate(self, prior: Tensor | None = None) -> Tensor:
        """Return the matrix, moved towards the prior by as much as it lacks rows. The default prior is diagonal."""
        mine = self.products / _mean_diagonal(self.products)
        prior = ((mine.diagonal(0, -2, -1) + 1) / 2).diag_embed() if prior is None else prior / _mean_diagonal(prior)
        return mine.lerp_(prior, 1 - self._trust())

    def regression(self, estimate: Tensor) -> Tensor:
        """Return the matrix [C, D] that best turns rows into their targets, with the estimate's prior as the ridge."""
        pulls = self.pulls * self._trust() / _mean_diagonal(self.products)
        return torch.cholesky_solve(pulls, torch.linalg.cholesky(estimate))

    def _trust(self) -> Tensor:
        rows = self.sums[..., :1, None].square() / self.sums[..., 1:, None].clamp(min=1e-30)
        return rows / (rows + _PRIOR_ROWS * self.products.shape[-1])


@dataclass(frozen=True)
class RoutedInputs:
    """Holds the inputs of a layer's experts. Every expert's XᵀX at once would be larger than the layer."""

    inputs: Offloaded  # [T, D]
    pooled: Tensor  # XᵀX of all experts together
    counts: Tensor  # of each expert's rows, on the host
    rows: Tensor  # [T × K], one expert's after another's
    gates: Tensor  # of those rows
    weights: Tensor  # of those rows, times their squared gates

    def hessians(
        self, experts: range, columns: int, module: nn.Module | None = None, outputs: Offloaded | None = None
    ) -> Hessian:
        """Return XᵀX of those experts' inputs, or with their `module` that of their down projections' inputs.

        The targets are such that an expert, after its gate, would give those `outputs` [T, D].
        All experts that have rows left take their next ones together, so the launches don't grow with the experts.
        """
        device, most = self.pooled.device, gathered_rows(len(self.pooled))
        counts, order = self.counts[experts.start : experts.stop].sort(descending=True, stable=True)
        ids = order + experts.start
        starts, there, ids = torch.stack([(self.counts.cumsum(0) - self.counts)[ids], counts, ids]).to(device)
        found = Hessian.empty(columns, device, len(experts), target_width=outputs.shape[1] if outputs else 0)
        for done in range(0, int(counts[0]), most):
            active = slice(int((counts > done).sum()))
            offsets = torch.arange(done, min(done + most, int(counts[0])), device=device)
            is_real = offsets < there[active, None]
            places = (starts[active, None] + offsets) * is_real
            tokens, weights = self.rows[places].flatten(), self.weights[places] * is_real
            rows, targets = self.inputs.rows(tokens).unflatten(0, places.shape), None
            if module:
                gates = self.gates[places].where(weights > 0, 1)
                rows = ungated(module, partial(inner_activations, module, ids[active]), rows, gates)
                targets = outputs.rows(tokens).unflatten(0, places.shape) / gates[..., None] if outputs else None
            found.add(rows, weights, targets)
        places = ids.argsort()
        return Hessian(found.products[places], found.sums[places], found.pulls[places])

    def estimates(self, module: nn.Module, experts: range, columns: int, is_down: bool) -> Tensor:
        """Return the estimates [B, C, C] for those experts' down projections, or else for their gate and up."""
        if is_down:  # the experts' neurons are unrelated, so there is no pooled matrix for these
            return self.hessians(experts, columns, module).estimate()
        return self.hessians(experts, columns).estimate(self.pooled)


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
    chosen, *by_pair = map(torch.cat, zip(*sums.routing, strict=True))
    order, counts = chosen.flatten().argsort(stable=True), chosen.flatten().bincount(minlength=architecture.experts)
    routing = (counts.cpu(), order // chosen.shape[1], *(values.flatten()[order] for values in by_pair))
    return hessians, RoutedInputs(sums.inputs.stored, hessians.pop(architecture.experts_path).estimate(), *routing)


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
        self.routing: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, passed: Batch, rows: _Rows) -> None:
        real, counts = passed.real, passed.without_padding(passed.part_of(self._weights[passed.source]))
        for name, routed in rows.experts.items():
            inputs, chosen, gates = (tensor[real] for tensor in routed)
            weights = gates.float().square() * relative_weights(passed, self._weights[passed.source])[:, None]
            self.inputs.append(inputs)
            self.routing.append((chosen, gates.float(), weights))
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


def relative_weights(batch: Batch, weights: Tensor) -> Tensor:
    """Return the batch's share of its source's weights, over each token's squared stream, since a norm follows: [T].

    A stream's size counts up to a multiple of its sequence's median. Otherwise an attention sink, whose stream is huge,
    would count for nothing in the late layer that must cancel it.
    """
    sizes = capped(batch.hidden.flatten(2).float().square().mean(2), batch.mask)
    return batch.without_padding(batch.part_of(weights) / sizes.clamp(min=1e-12))


def capped(squares: Tensor, mask: Tensor) -> Tensor:
    """Return tokens' squared sizes [sequences, length], each at most a multiple of its sequence's median."""
    ordered = squares.masked_fill(~mask, torch.inf).sort(1).values
    return squares.minimum(_MOST_SIZE * ordered.gather(1, mask.sum(1, keepdim=True) // 2))


def _mean_diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(0, -2, -1).mean(-1).clamp(min=1e-30)[..., None, None]
