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

# Takes a set of columns [B, width, R], which it may overwrite, their costs [B, width] and their group's scales. Returns
# the rounded values, and whatever else is to be kept, each as [B, n, ...].
Nearest = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]

_BLOCK = 32  # columns, which take on all earlier errors in one product
_DAMPING = 0.01


def round_to_nearest(codec: GridCodec, weights: Tensor) -> Rounded:
    """Round each weight of [B, R, C] alone. That needs no data."""
    steps, *offsets = codec.best_grids(weights, torch.ones_like(weights[:, 0]))
    ratios = _less(weights, *offsets).unflatten(2, (steps.shape[2], -1)) / steps[..., None]
    return Rounded(codec.codes(ratios).flatten(2), steps, *offsets)


def gptq(codec: GridCodec, weights: Tensor, hessians: Tensor) -> Rounded:
    """Round weights [B, R, C], given XᵀX of their inputs [B, C, C]. The grids are chosen beforehand."""

    def nearest(column: Tensor, _: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        codes = codec.codes(column.div_(steps))
        return codes * steps, codes

    feedback = Feedback(hessians)
    steps, *offsets = codec.best_grids(weights, feedback.costs)
    (codes,) = feedback.round(nearest, _less(weights, *offsets).mT, steps.mT[:, :, None])
    return Rounded(codes.mT.contiguous(), steps, *offsets)


def _less(weights: Tensor, offsets: Tensor | None = None) -> Tensor:
    return (
        weights if offsets is None else (weights.unflatten(2, (offsets.shape[2], -1)) - offsets[..., None]).flatten(2)
    )


class Feedback:
    """Holds how rounding errors are carried to later columns, for any matrices that read the same inputs.

    Columns are rounded in *sets* of `width` neighbours, and sets with larger inputs go first.
    """

    def __init__(self, hessians: Tensor, width: int = 1) -> None:
        sizes = hessians.diagonal(dim1=1, dim2=2).unflatten(1, (-1, width)).sum(2)
        self._width, self._order = width, sizes.argsort(dim=1, descending=True, stable=True)
        self._matrix, self._place = torch.arange(len(sizes), device=sizes.device)[:, None], self._order.argsort(1)
        columns = (self._order[..., None] * width + torch.arange(width, device=sizes.device)).flatten(1)
        self._shares, self._costs = _factorise(hessians, columns, width)

    @property
    def costs(self) -> Tensor:
        """The cost [B, C] of an error in each column, once later sets have taken it on."""
        return self._restored(self._costs)

    def round(self, nearest: Nearest, weights: Tensor, scales: Tensor) -> list[Tensor]:
        """Round weights [B, C, R], and return all that `nearest` gives beside the values, in the columns' order.

        `scales` is [B, G, ...], and each set lies within one of those groups.
        """
        width, (_, columns, _) = self._width, weights.shape
        targets = weights.unflatten(1, (-1, width))[self._matrix, self._order].flatten(1, 2).contiguous()
        scales = scales[self._matrix, self._order // (columns // width // scales.shape[1])]
        errors, found = torch.empty_like(targets), []
        for start in range(0, columns, _BLOCK):
            block = slice(start, start + _BLOCK)
            moved = targets[:, block].baddbmm(self._shares[:, block, :start], errors[:, :start])
            for first, wanted in zip(range(start, columns, width), moved.split(width, 1), strict=False):
                these, earlier = slice(first, first + width), slice(start, first)
                wanted = wanted.baddbmm(self._shares[:, these, earlier], errors[:, earlier])
                values, *kept = nearest(wanted, self._costs[:, first // width], scales[:, first // width])
                errors[:, these] = targets[:, these] - values
                found.append(kept)
        del targets, errors
        return [self._restored(torch.stack(parts, 1)) for parts in zip(*found, strict=True)]

    def _restored(self, by_set: Tensor) -> Tensor:
        return by_set[self._matrix, self._place].flatten(1, 2)


def _factorise(hessians: Tensor, order: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return the share of each earlier column's error that a column takes on [B, C, C], and the costs by set."""
    backwards = order.flip(1)  # which makes Cholesky's lower factor the upper one
    damped = hessians[torch.arange(len(order), device=order.device)[:, None], backwards]
    damped = damped.gather(2, backwards[:, None].expand_as(damped))
    damped /= damped.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)[:, None, None]
    diagonal = damped.diagonal(dim1=1, dim2=2)
    # Not a share of the mean, as is usual: a few massive activations would then drown all other columns.
    diagonal += _DAMPING * (diagonal + diagonal.sort(1).values[:, order.shape[1] // 2, None]) + 1e-12
    factor = torch.linalg.cholesky(damped).mT.flip(1, 2).unflatten(1, (-1, width))
    del damped, diagonal
    pivots = factor.unflatten(3, (-1, width)).diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2).contiguous()
    shares = torch.linalg.solve_triangular(pivots, factor, upper=False)
    return shares.flatten(1, 2).contiguous(), pivots.square().sum(2)
