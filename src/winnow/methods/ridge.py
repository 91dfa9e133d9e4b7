"""Ridge regression on the change in a layer's down projections.

A token's output is Σ g h Wᵀ over its experts, with h an expert's inner activation and g its gate. That is linear
in every W, so their changes are fitted together, by sweeps in which each expert solves one I × I system against
what the others have left of the error.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# Multiples of the features' own energy, from cautious to bold.
STRENGTHS = (4.0, 1.0, 0.25, 0.06)
_LEAST_GAIN = 0.01  # of the error; a step that gains less ends the search
# Only this share of the fitted change is applied. Later layers make up the rest on text like the calibration set,
# and other text is harmed less.
DAMPING = 0.5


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
    unchanged = least = _total(checking.error)
    best = Fit(None, None, 1.0)
    for strength in STRENGTHS:
        solver.sweep(strength)
        error = _total(solver.checking_error)
        if not error < least:
            break
        damped_error = _total(checking.error.lerp(solver.checking_error, DAMPING))
        best = Fit(DAMPING * solver.change.mT, strength, damped_error / unchanged)
        if error > least * (1 - _LEAST_GAIN):
            break
        least = error
    return best


def _total(error: Tensor) -> float:
    return float(error.square().sum())


class _Solver:
    def __init__(self, down: Tensor, fitting: Equations, checking: Equations) -> None:
        self._fitting, self._checking = fitting, checking
        self._fitting_error, self.checking_error = fitting.error.clone(), checking.error.clone()  # what is left
        self._grams = {expert: h.float().T @ h.float() for expert, (_, h) in fitting.features.items()}
        # Midway between one ridge for all neurons, which freezes the quiet ones, and one each, which overfits them.
        mean = torch.stack([gram.diagonal().mean() for gram in self._grams.values()]).mean().clamp(min=1e-30)
        self._ridges = {e: (gram.diagonal() / mean).sqrt().add(1e-3) * mean for e, gram in self._grams.items()}
        self.change = torch.zeros(down.mT.shape, device=down.device)  # [E, I, D]

    def sweep(self, strength: float) -> None:
        for expert, (rows, features) in self._fitting.features.items():
            ridge = strength * self._ridges[expert]
            pull = features.T @ self._fitting_error.index_select(0, rows).to(features.dtype)
            factor = torch.linalg.cholesky(self._grams[expert] + ridge.diag())
            step = torch.cholesky_solve(pull.float() - ridge[:, None] * self.change[expert], factor)
            self._move(expert, step.to(features.dtype))

    def _move(self, expert: int, step: Tensor) -> None:
        self.change[expert] += step
        for equations, error in ((self._fitting, self._fitting_error), (self._checking, self.checking_error)):
            if expert in equations.features:
                rows, features = equations.features[expert]
                error.index_add_(0, rows, (features @ -step).float())
