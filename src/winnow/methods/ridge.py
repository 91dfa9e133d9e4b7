"""Ridge regression on the change in a layer's down projections.

A token's output is Σ g h Wᵀ over its experts, with h an expert's inner activation and g its gate. That is linear
in every W, so their changes are fitted together, by sweeps in which each expert solves one I × I system against
what the others have left of the error.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# Multiples of the features' own energy, from cautious to bold.
STRENGTHS = (8.0, 2.0, 0.5, 0.125, 0.03)
_LEAST_GAIN = 0.01  # of the error; a step that gains less ends the search


@dataclass(frozen=True)
class Equations:
    """Per token, Σ features ΔWᵀ over its experts should equal `error`."""

    error: Tensor  # [T, D], float32
    features: dict[int, tuple[Tensor, Tensor]]  # by expert: its rows [n], and g h at those rows [n, I]


@dataclass(frozen=True)
class Fit:
    change: Tensor | None  # [E, D, I], or None where no change did best
    strength: float | None
    error_share: float  # the checking tokens' squared error, as a share of that with no change


def fit_down_projections(down: Tensor, fitting: Equations, checking: Equations) -> Fit:
    """Fit on `fitting` with ever less ridge, each from the last solution, while the error on `checking` falls."""
    solver = _Solver(down, fitting, checking)
    unchanged = least = solver.checking_error()
    best = Fit(None, None, 1.0)
    for strength in STRENGTHS:
        solver.sweep(strength)
        error = solver.checking_error()
        if not error < least:
            break
        best = Fit(solver.change.mT.clone(), strength, error / unchanged)
        if error > least * (1 - _LEAST_GAIN):
            break
        least = error
    return best


class _Solver:
    def __init__(self, down: Tensor, fitting: Equations, checking: Equations) -> None:
        self._fitting = fitting
        self._remaining = [(equations.features, equations.error.clone()) for equations in (fitting, checking)]
        self._grams = {expert: h.float().T @ h.float() for expert, (_, h) in fitting.features.items()}
        # Midway between one ridge for all neurons, which freezes the quiet ones, and one each, which overfits them.
        mean = torch.stack([gram.diagonal().mean() for gram in self._grams.values()]).mean().clamp(min=1e-30)
        self._ridges = {e: (gram.diagonal() / mean).sqrt().add(1e-3) * mean for e, gram in self._grams.items()}
        self._down = down
        self.change = torch.zeros(down.mT.shape, device=down.device)  # [E, I, D]

    def checking_error(self) -> float:
        return float(self._remaining[1][1].square().sum())

    def sweep(self, strength: float) -> None:
        for expert, (rows, features) in self._fitting.features.items():
            ridge = strength * self._ridges[expert]
            pull = features.T @ self._remaining[0][1].index_select(0, rows).to(features.dtype)
            factor = torch.linalg.cholesky(self._grams[expert] + ridge.diag())
            step = torch.cholesky_solve(pull.float() - ridge[:, None] * self.change[expert], factor)
            self._move(expert, step.to(features.dtype))

    def _move(self, expert: int, step: Tensor) -> None:
        self.change[expert] += step
        for features, error in self._remaining:
            if expert in features:
                rows, h = features[expert]
                error.index_add_(0, rows, (h @ step).float(), alpha=-1)
