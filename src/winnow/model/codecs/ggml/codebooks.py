"""Round to ggml's IQ2 and IQ3 types, in which 8 or 4 weights share one entry of a codebook, and each has a sign.

Comparing a vector with every entry is slow. So its space is cut into cells, and it meets only the entries that are
nearest to its cell's centre. That adds about 2% to the squared error, and takes a third of the time.

Letters are those of `blocks`, and V is the weights in an entry.
"""

from dataclasses import dataclass
from functools import cache

import torch
from gguf import quants
from torch import Tensor

from winnow.model.codecs.ggml.blocks import BlockCodec

_CELL_BITS = 16
_OUTLIER_SHARE = 0.55  # the least that a group's size is of its largest weight, so that the first try does not clip it
_SIGNS = 8  # that are stored together


@dataclass(frozen=True)
class CodebookCodec(BlockCodec):
    """Has a codebook from the package `gguf`. A try is a group's size divided by its step."""

    has_even_signs: bool  # the last of 8 signs is not stored, and makes the negative ones even in number

    def _scales(self, groups: Tensor, tries: Tensor) -> Tensor:
        # Between the root mean square and the largest, since the codebooks are round but end abruptly.
        squares = groups.square()
        least = _OUTLIER_SHARE * squares.amax(3, keepdim=True).sqrt()
        return squares.square_().mean(3, keepdim=True).pow_(0.25).maximum(least) / tries[:, None, None]

    def _codes(self, ratios: Tensor, costs: Tensor) -> Tensor:
        signs = self._signs(ratios[:, :, :1], costs[:, :, None, :, None])  # every step is positive
        book = _codebook(self.name, ratios.device)
        vectors = (ratios * signs).unflatten(3, (-1, book.width)).permute(0, 1, 3, 2, 5, 4).contiguous()
        nearest = book.nearest(vectors.flatten(0, 2).flatten(1, 2), costs.reshape(-1, book.width))
        return nearest.view_as(vectors).permute(0, 1, 3, 2, 5, 4).flatten(3, 4) * signs

    def _unsigned(self, codes: Tensor) -> Tensor:
        """Return for each weight twice the index of its entry, plus 1 if it is negative."""
        book = _codebook(self.name, codes.device)
        indices = book.indices(codes.abs().unflatten(2, (-1, book.width)))
        return (2 * indices[..., None] + (codes < 0).unflatten(2, (-1, book.width))).flatten(2)

    def _signs(self, weights: Tensor, costs: Tensor) -> Tensor:
        """Return the weights' signs. Where they must be even and are not, the one that matters least is wrong."""
        signs = (1 - 2 * (weights < 0).float()).unflatten(3, (-1, _SIGNS))
        if self.has_even_signs:
            least = (weights.abs() * costs).view_as(signs).min(4, keepdim=True).indices
            signs = signs.scatter(4, least, signs.gather(4, least) * signs.prod(4, keepdim=True))
        return signs.flatten(3, 4)


def codebook_entries(name: str) -> Tensor:
    """Return a type's entries in units of their least number, which is ggml's factor between a unit and a step."""
    (source := getattr(quants, name)).init_grid()
    return torch.from_numpy(source.grid[0, 0] / source.grid.min())


class _Codebook:
    """Finds the entries that are nearest to vectors."""

    def __init__(self, name: str, device: torch.device) -> None:
        entries = codebook_entries(name)
        self.width = entries.shape[1]
        self._cuts = 2 ** (_CELL_BITS // self.width)  # of each axis
        self._cell_size = (float(entries.max()) + 1) / self._cuts
        self._places = self._cuts ** torch.arange(self.width).flip(0).float()
        centres = (torch.cartesian_prod(*[torch.arange(self._cuts)] * self.width) + 0.5) * self._cell_size
        near = [torch.cdist(some, entries).topk(self.width, largest=False).indices for some in centres.split(1024)]
        by_cell = torch.zeros(len(centres), dtype=torch.int16)  # no two entries share a cell
        by_cell[self._cells(entries)] = torch.arange(len(entries), dtype=torch.int16)
        self._candidates, self._by_cell = entries[torch.cat(near)].to(device), by_cell.to(device)
        self._places = self._places.to(device)

    def nearest(self, vectors: Tensor, costs: Tensor) -> Tensor:
        """Return an entry for each of the vectors [sets, vectors, V], given each set's costs [sets, V]."""
        cells = self._cells(vectors).flatten()
        errors = self._candidates.index_select(0, cells).sub_(vectors.view(-1, 1, self.width)).square_()
        best = (costs[:, None] @ errors.view(len(costs), -1, self.width).mT).view(len(cells), -1).min(1).indices
        return self._candidates.flatten(0, 1).index_select(0, best.add_(cells, alpha=self.width))

    def indices(self, entries: Tensor) -> Tensor:
        return self._by_cell[self._cells(entries)]

    def _cells(self, vectors: Tensor) -> Tensor:
        return (vectors / self._cell_size).floor_().clamp_(0, self._cuts - 1).mul_(self._places).sum(-1).long()


_codebook = cache(_Codebook)
