"""Fit the change in a layer's down projections by ridge regression.

A token's output is Σ g h Wᵀ over its experts, with h an expert's inner activation and g its gate. That is linear
in every W, so their changes are fitted together, by sweeps in which each expert solves one I × I system against
what the others have left of the error.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from winnow.engine.offload import Offloaded, OffloadStore
from winnow.errors import WinnowError

# Multiples of the features' energy, from cautious to bold.
STRENGTHS = (4.0, 1.0, 0.25, 0.06)
_LEAST_GAIN = 0.01  # of the error; a step that gains less ends the search
# Only this share of the fitted change is applied. Later layers make up the rest on text like the calibration set,
# and other text is harmed less.
DAMPING = 0.5
_ROWS = 4096  # of an error, summed at once


@dataclass(frozen=True)
class Equations:
    """The equations require that, for each token, Σ features ΔWᵀ over its experts equals `error`."""

    error: Offloaded  # [T, D], float32
    features: dict[int, tuple[Tensor, Offloaded]]  # by expert: its rows [n], and g h at those rows [n, I]


@dataclass(frozen=True)
class Fit:
    """A fit says how strong a ridge was chosen, and what it gained."""

    strength: float | None  # None where no change did best
    error_share: float  # the checking tokens' squared error, as a share of that with no change


def fit_down_projections(
    down: Tensor, fitting: Equations, checking: Equations, offload: OffloadStore
) -> tuple[Tensor | None, Fit]:
    """Fit on `fitting` with ever less ridge, each from the last solution, while the error on `checking` falls.

    Returns the change [E, D, I], or None where no change did best, and the fit. It uses up `fitting.error`.
    """
    left = Equations(offload.join([checking.error], is_hot=True), checking.features)
    solver = _Solver(down, fitting, left)

    def error_after(share: float) -> float:
        """Return the checking error if that share of the change so far were applied."""
        pairs = zip(checking.error.get().split(_ROWS), left.error.get().split(_ROWS), strict=True)
        sums = [old.to(down.device).lerp(new.to(down.device), share).square().sum() for old, new in pairs]
        return sum(torch.stack(sums).tolist())

    unchanged = least = error_after(0)
    change, fit = None, Fit(None, 1.0)
    for strength in STRENGTHS:
        solver.sweep(strength)
        error = error_after(1)
        if not error < least:
            break
        change = torch.mul(solver.change, DAMPING, out=change)  # in the room of the one before
        fit = Fit(strength, error_after(DAMPING) / unchanged)
        if error > least * (1 - _LEAST_GAIN):
            break
        least = error
    return None if change is None else change.mT, fit


class _Solver:
    """A solver takes what it has fitted out of the errors of both sets of equations."""

    def __init__(self, down: Tensor, fitting: Equations, checking: Equations) -> None:
        self._fitting, self._checking, self._device = fitting, checking, down.device
        features = ((expert, stored.get().to(down.device).float()) for expert, (_, stored) in fitting.features.items())
        self._grams = {expert: h.T @ h for expert, h in features}
        # Midway between one ridge for all neurons, which freezes the quiet ones, and one each, which overfits them.
        mean = torch.stack([gram.diagonal().mean() for gram in self._grams.values()]).mean().clamp(min=1e-30)
        self._ridges = {e: (gram.diagonal() / mean).sqrt().add(1e-3) * mean for e, gram in self._grams.items()}
        self.change = torch.zeros(down.mT.shape, device=down.device)  # [E, I, D]

    def sweep(self, strength: float) -> None:
        faults = []
        for expert, (rows, stored) in self._fitting.features.items():
            ridge, features = strength * self._ridges[expert], stored.get().to(self._device)
            pull = features.T @ self._fitting.error.rows(rows).to(features.dtype)
            factor, fault = torch.linalg.cholesky_ex(self._grams[expert] + ridge.diag())
            faults.append(fault)
            step = torch.cholesky_solve(pull.float() - ridge[:, None] * self.change[expert], factor)
            self._move(expert, step.to(features.dtype))
        if torch.stack(faults).any():  # asked only now, since the host must wait for the answer
            raise WinnowError("The refit's equations have no solution in this precision. Try dtype=float32.")

    def _move(self, expert: int, step: Tensor) -> None:
        self.change[expert] += step
        for equations in (self._fitting, self._checking):
            if expert in equations.features:
                rows, stored = equations.features[expert]
                equations.error.add_to_rows(rows, stored.get().to(self._device) @ -step)
