"""Build decoder layers in transformers' stock classes, reading their weights when they are needed."""

import copy
import logging
from collections.abc import Collection
from concurrent.futures import Future

import torch
from torch import Tensor, nn

from winnow.engine.background import BackgroundWorker, adopt
from winnow.engine.compute import Compute
from winnow.engine.devices import is_out_of_memory
from winnow.engine.input_rounding import round_inputs
from winnow.engine.partial_model import PartialModel, assign, weightless_model
from winnow.errors import WinnowError
from winnow.model.architecture.expert_weights import ExpertWeights
from winnow.model.architecture.stock import loaded_dtype
from winnow.model.checkpoint.weights import Weights

log = logging.getLogger(__name__)


class LayerLoader:
    """A loader builds decoder layers, and may read one in the background while another runs."""

    def __init__(self, weights: Weights, compute: Compute, partial_model: PartialModel) -> None:
        self._weights, self._compute, self._model = weights, compute, partial_model.model
        self._templates = {weights.architecture.experts: partial_model.templates}
        self._worker = BackgroundWorker(compute.device)
        self._prefetched: dict[int, Future[nn.Module]] = {}

    def build(self, index: int, experts: ExpertWeights | None = None, unread: Collection[str] = ()) -> nn.Module:
        """Return a new decoder layer, with `experts` in place of the stored ones if given.

        The experts' tensors whose roles are `unread` are left for the caller to fill.
        """
        weights, architecture, device = self._weights, self._weights.architecture, self._compute.device
        count = len(experts["router"]) if experts else architecture.experts
        if count not in self._templates:
            self._templates[count] = weightless_model(weights, self._compute, count).get_submodule(architecture.stack)
        layer = copy.deepcopy(self._templates[count][index])
        self._check_room(index, layer)
        prefix = f"{architecture.stack}.{index}."
        dtypes = {name: loaded_dtype(self._model, prefix + name, t.dtype) for name, t in layer.state_dict().items()}
        others = ((n.removeprefix(prefix), t) for n, t in weights.others(lambda n: n.startswith(prefix), device))
        state = {name: tensor.to(dtypes[name]) for name, tensor in others}
        for role, tensor in architecture.tensors_of(index).items():
            dtype = dtypes[tensor.name]
            if experts:
                state[tensor.name] = architecture.loaded_form(role, experts[role]).to(device, dtype).contiguous()
            elif role in unread:
                state[tensor.name] = torch.empty(tensor.meta(count).shape, dtype=dtype, device=device)
            else:
                state[tensor.name] = weights.loaded(index, role, device, dtype)
        if table := architecture.hash_tables.get(index):
            state[table] = (experts["hash_table"] if experts else weights.hash_table(index)).to(device, dtypes[table])
        assign(layer, state, device)
        if self._compute.rounds_inputs:
            round_inputs(layer, index, weights.map)
        return layer

    def prefetch(self, index: int) -> None:
        """Begin to build the layer that `take` will return."""
        self._prefetched = {index: self._worker.submit(lambda: self.build(index))}

    def take(self, index: int) -> nn.Module:
        """Return the prefetched layer if it is this one, and else a new one."""
        if index not in self._prefetched:
            self.drop_prefetched()
            return self.build(index)
        try:
            layer = self._prefetched.pop(index).result()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            log.info("Layer %d did not fit beside the one before it, and is read again", index)
        else:
            adopt([*layer.parameters(), *layer.buffers()])
            return layer
        return self.build(index)  # here, where the failed attempt's tensors are gone

    def drop_prefetched(self) -> bool:
        """Free the prefetched layer, and return whether there was one. A fault in it recurs when it is built again."""
        prefetched, self._prefetched = self._prefetched, {}
        for future in prefetched.values():
            future.exception()  # waits for it
        return bool(prefetched)

    def _check_room(self, index: int, layer: nn.Module) -> None:
        compute = self._compute
        needed = sum(map(Tensor.numel, layer.parameters())) * compute.dtype.itemsize
        if needed > compute.memory_bytes:
            raise WinnowError(
                f"max_memory_gb={compute.memory_bytes / 1e9:.3g}: layer {index} alone takes {needed / 1e9:.3g} GB in "
                f"{compute.dtype_name}. Raise it, or choose a `device` with more memory."
            )
