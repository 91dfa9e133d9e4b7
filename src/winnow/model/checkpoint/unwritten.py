"""Read a checkpoint whose weights are made as they are needed, so that they take no room on disk."""

import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from winnow.model.checkpoint.headers import Header
from winnow.model.checkpoint.weights import StoredMatrix, Weights
from winnow.model.tensors.files import Shards


class UnwrittenWeights(Weights):
    """Has a folder with all that a checkpoint holds but its shards."""

    def __init__(self, folder: Path, shards: Shards, trust_remote_code: bool = False) -> None:
        self._shards, self._made = shards, dict[str, Tensor]()
        super().__init__(folder, trust_remote_code)

    def stored(self, name: str) -> Tensor:
        if name in self._made:
            return self._made[name]
        pending = self._shards[self.headers[name].shard][name]
        pieces = [piece.flatten() for piece in pending.pieces()]
        return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(pending.shape)

    def _read_headers(self) -> dict[str, Header]:
        return {
            name: Header(shard, pending.stored_dtype, tuple(pending.shape))
            for shard, tensors in sorted(self._shards.items())
            for name, pending in sorted(tensors.items())
        }

    def _check_shards(self) -> None:
        """Check nothing, since there are none. The files that they would be made from have been checked."""

    def _fill(self, stack: Tensor, matrices: Sequence[StoredMatrix]) -> None:
        """Make each fused tensor once, and not for each of its experts. A copy holds it, as threads share this one."""
        fused, holder = {matrix.name for matrix in matrices if matrix.place is not None}, copy.copy(self)
        holder._made = {part: self.stored(part) for name in fused for part in self.map.tensors[name].stored}
        Weights._fill(holder, stack, matrices)
