"""Measure the memory that tensors take, independently of Winnow's accounts."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemory(TorchDispatchMode):
    """Records the peak bytes of the tensors that operations make on this thread."""

    def __init__(self):
        super().__init__()
        self.alive, self.at_most, self.peak = {}, 0, 0

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        output = operation(*arguments, **(options or {}))
        given, made = (
            [t.untyped_storage() for t in tree_leaves(tree) if torch.is_tensor(t) and not t.is_meta]
            for tree in (arguments, output)
        )
        old = set(map(StorageWeakRef, given))
        new = {key: storage.nbytes() for storage in made if (key := StorageWeakRef(storage)) not in old}
        self.alive |= new
        self.at_most += sum(new.values())
        if self.at_most > self.peak:  # only then is it worth finding what has been freed
            self.alive = {storage: size for storage, size in self.alive.items() if not storage.expired()}
            self.at_most = sum(self.alive.values())
            self.peak = max(self.peak, self.at_most)
        return output
