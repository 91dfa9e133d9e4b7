"""Run the stock model with only some of its decoder layers loaded.

The model does all but the layers' work, so no architecture's embeddings, masks or head are rewritten here.

To run some layers, the model's forward pass is begun again. Stand-ins hand on what the layer before gave last time,
the real layers get whatever the model passes them, and the pass is then abandoned.
"""

from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from winnow.engine.backends import fastest_implementation
from winnow.engine.compute import Compute
from winnow.errors import naming_model
from winnow.model.architecture.stock import fill_buffers, head_path, loaded_dtype
from winnow.model.checkpoint.weights import Weights

# What a layer returns: the residual stream, then anything else that the model hands to the next layer.
Outputs = tuple[Tensor | None, ...]
_After = Callable[[Outputs], object]
_Visit = Callable[[int, tuple[Any, ...], dict[str, Any]], Outputs]


class _Abandoned(Exception):
    pass


def weightless_model(weights: Weights, compute: Compute, experts: int | None = None) -> Any:
    """Return the stock model with its computed buffers, and with every stored tensor still on the meta device."""
    model = weights.architecture.build(compute.dtype, experts)
    for path in weights.architecture.towers:
        model.set_submodule(path, nn.Identity())
    fill_buffers(model)
    model.config.get_text_config()._experts_implementation = fastest_implementation(compute.device)
    return model


def assign(module: nn.Module, state: Mapping[str, Tensor], device: torch.device) -> None:
    """Give the module its weights, on the device. Whatever `state` lacks stays without weights."""
    module.load_state_dict(state, strict=False, assign=True)
    module._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device)).requires_grad_(False)


class PartialModel:
    """A partial model runs whichever decoder layers it is given, and its head."""

    def __init__(self, weights: Weights, compute: Compute) -> None:
        self._weights, self._compute = weights, compute
        self.model = weightless_model(weights, compute)
        self.templates = list(self.model.get_submodule(weights.architecture.stack))
        stand_ins = [_StandIn(layer, partial(self._visit, index)) for index, layer in enumerate(self.templates)]
        self.model.set_submodule(weights.architecture.stack, nn.ModuleList(stand_ins))
        self.head, self._head_prefix = self.model.get_submodule(path := head_path(self.model)), f"{path}."
        self._extra_outputs = 0
        self._load(lambda name: not name.startswith(self._head_prefix))  # observation needs no head

    def run_layers(
        self, layers: Mapping[int, nn.Module], ids: Tensor, mask: Tensor | None, before: Outputs, after: _After
    ) -> Outputs:
        """Run consecutive layers on `before`, the output of the one before them. `after` sees each one's outputs."""
        first, last, latest = min(layers), max(layers), before
        self._extra_outputs = max(0, len(before) - 1)

        def visit(visited: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outputs:
            nonlocal latest
            if visited < first - 1:  # NaN, so that a model which read these could not go unnoticed
                return tuple(_spoiled(tensor) for tensor in before)
            if visited >= first:
                after(latest := self._call(layers[visited], args, kwargs))
            # After its last layer the model goes on to the head, so that a second pass over the layers would show.
            if visited == last < len(self.templates) - 1:
                raise _Abandoned
            return latest

        with self.head.register_forward_pre_hook(_abandon), suppress(_Abandoned):
            self._forward(ids, mask, visit)
        return latest

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the head's output for the last layer's, [T, D] -> [T, vocabulary]. A layer must have run before."""
        if self.head.weight.is_meta:
            self._load(lambda name: name.startswith(self._head_prefix))
        outputs = (hidden[None].to(self._compute.device), *[None] * self._extra_outputs)
        ids = torch.zeros(1, len(hidden), dtype=torch.long, device=self._compute.device)
        return self._forward(ids, None, lambda *_: outputs, hidden.requires_grad).logits[0]

    def _forward(self, ids: Tensor, mask: Tensor | None, visit: _Visit, is_traced: bool = False) -> Any:
        self._visitor, self._visits = visit, 0
        try:
            with torch.set_grad_enabled(is_traced):
                return self.model(input_ids=ids, attention_mask=mask, use_cache=False)
        finally:
            del self._visitor  # it holds a layer

    def _visit(self, index: int, *args: Any, **kwargs: Any) -> Outputs | Tensor | None:
        if index != self._visits:
            self._refuse("it does not run its layers once each, in order")
        self._visits += 1
        outputs = self._visitor(index, args, kwargs)
        return outputs if self._extra_outputs else outputs[0]

    def _call(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outputs:
        config = self._weights.architecture.text_config
        # Gemma-4 always writes these, and reads them only where its config says so.
        unread = kwargs.get("shared_kv_states") if getattr(config, "num_kv_shared_layers", None) == 0 else None
        given = (value for value in (*args, *kwargs.values()) if value is not unread)
        sizes = [(value, len(value)) for value in given if isinstance(value, MutableMapping | MutableSequence)]
        result = layer(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        is_plain = all(output is None or isinstance(output, Tensor) for output in outputs)
        if not is_plain or any(len(value) != size for value, size in sizes):
            self._refuse("its layers share a store of earlier results, so they can't be run one at a time")
        self._extra_outputs = len(outputs) - 1
        return outputs

    def _load(self, wanted: Callable[[str], bool]) -> None:
        built = {name: tensor.dtype for name, tensor in self.model.state_dict().items() if wanted(name)}
        tied = {name: source for name, source in self.model.all_tied_weights_keys.items() if name in built}
        state = {
            name: tensor.to(loaded_dtype(self.model, name, built[name]))
            for name, tensor in self._weights.others(built.__contains__, self._compute.device)
        }
        known = self.model.state_dict() | state
        assign(self.model, {name: known[source] for name, source in tied.items()} | state, self._compute.device)

    def _refuse(self, reason: str) -> NoReturn:
        with naming_model(self._weights.folder):
            self._weights.architecture.refuse(reason)


def _abandon(*_: object) -> NoReturn:
    raise _Abandoned


def _spoiled(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return tensor.new_full((), torch.nan).expand_as(tensor)


class _StandIn(nn.Module):
    def __init__(self, layer: nn.Module, visit: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_layer=layer, forward=visit)  # not as a submodule: it has no weights

    def __getattr__(self, name: str) -> Any:
        """Return the real layer's attribute, since models read a layer's kind from it."""
        return getattr(vars(self)["_layer"], name)
