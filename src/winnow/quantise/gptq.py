"""Round batches of matrices, plainly or by GPTQ (arXiv 2210.17323).

GPTQ minimises tr(Δ H Δᵀ), with Δ the rounding error and H = XᵀX of the matrix's inputs. With H = U Uᵀ and U upper
triangular, that is ‖Δ U‖², whose column j depends only on the errors of columns up to j. So each column is rounded
after it has taken on the errors before it. This is QuIP's form of GPTQ (arXiv 2307.13304), which needs no inverse.

Letters: B matrices, R rows, C columns, G groups.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from winnow.model.codecs.grid import GridCodec, Rounded

_BLOCK = 32  # columns, which take on all earlier errors in one product
_DAMPING = 0.01


def round_to_nearest(codec: GridCodec, weights: Tensor) -> Rounded:
    """Round each weight of [B, R, C] alone. That needs no data."""
    steps = codec.best_steps(weights, torch.ones_like(weights[:, 0]))
    ratios = weights.unflatten(2, (steps.shape[2], -1)) / steps[..., None]
    return Rounded(codec.codes(ratios).flatten(2), steps)


def gptq(codec: GridCodec, weights: Tensor, hessians: Tensor) -> Rounded:
    """Round weights [B, R, C], given XᵀX of their inputs [B, C, C]."""
    feedback = Feedback(hessians)
    steps = codec.best_steps(weights, feedback.costs)
    return Rounded(feedback.codes(codec.codes, weights, steps), steps)


class Feedback:
    """Holds how each column's error is carried to later ones, for any matrices that read the same inputs.

    Columns with larger inputs go first. The steps are chosen beforehand, so a runtime needs no permutation.
    """

    def __init__(self, hessians: Tensor) -> None:
        self._order = hessians.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
        self._place = self._order.argsort(1)
        self._shares, costs = _factorise(hessians, self._order)
        self.costs = costs.gather(1, self._place)  # [B, C], of an error in each column once later ones have taken it on

    def codes(self, nearest: Callable[[Tensor], Tensor], weights: Tensor, steps: Tensor) -> Tensor:
        """Return the codes for weights [B, R, C] and their steps [B, R, G]. `nearest` rounds a weight over its step."""
        columns, matrix = weights.shape[2], torch.arange(len(weights), device=weights.device)[:, None]
        # From here on a column is a row, in the order of rounding.
        targets = weights.mT[matrix, self._order].contiguous()
        column_steps = steps.mT.contiguous()[matrix, self._order // (columns // steps.shape[2])]
        codes, errors = torch.empty_like(targets), torch.empty_like(targets)
        for start in range(0, columns, _BLOCK):
            block = slice(start, start + _BLOCK)
            moved = targets[:, block].baddbmm(self._shares[:, block, :start], errors[:, :start])
            for column in range(start, min(start + _BLOCK, columns)):
                one, earlier = slice(column, column + 1), slice(start, column)
                wanted = moved[:, column - start, None].baddbmm(self._shares[:, one, earlier], errors[:, earlier])
                codes[:, one] = rounded = nearest(wanted.div_(column_steps[:, one]))
                errors[:, one] = targets[:, one].addcmul(rounded, column_steps[:, one], value=-1)
        return codes[matrix, self._place].mT.contiguous()


def _factorise(hessians: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Return the share of each earlier column's error that a column takes on [B, C, C], and its error's cost [B, C]."""
    backwards = order.flip(1)  # which makes Cholesky's lower factor the upper one
    damped = hessians[torch.arange(len(order), device=order.device)[:, None], backwards]
    damped = damped.gather(2, backwards[:, None].expand_as(damped))
    damped /= damped.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)[:, None, None]
    diagonal = damped.diagonal(dim1=1, dim2=2)
    # Not a share of the mean, as is usual: a few massive activations would then drown all other columns.
    diagonal += _DAMPING * (diagonal + diagonal.sort(1).values[:, order.shape[1] // 2, None]) + 1e-12
    factor = torch.linalg.cholesky(damped).mT.flip(1, 2)
    pivots = factor.diagonal(dim1=1, dim2=2).clone()
    return factor.div_(pivots[..., None]).contiguous(), pivots.square()
