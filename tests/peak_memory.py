"""Measure the memory that tensors take, independently of Winnow's accounts."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemory(TorchDispatchMode):
    """Records the peak bytes of the tensors that operations make on this thread."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        output = operation(*arguments, **(options or {}))
        given, made = (
            [t.untyped_storage() for t in tree_leaves(tree) if torch.is_tensor(t)] for tree in (arguments, output)
        )
        self.alive = {storage: size for storage, size in self.alive.items() if not storage.expired()}
        old = set(map(StorageWeakRef, given))
        self.alive |= {StorageWeakRef(new): new.nbytes() for new in made if StorageWeakRef(new) not in old}
        self.peak = max(self.peak, sum(self.alive.values()))
        return output
