"""Run a checkpoint one decoder layer at a time, in transformers' stock classes."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.models.compute import Compute
from winnow.models.expert_weights import ExpertWeights
from winnow.models.shelf import Held, Shelf
from winnow.models.shell import Shell, assign, loaded_dtype, weightless_model
from winnow.models.weights import Weights

_ACTIVATIONS_SHARE = 0.25  # of the memory that a layer leaves; beyond it they go to disk
_WAVE_SHARE = 0.1  # of the memory, for the residual stream of the tokens that pass through a loaded model together


@dataclass(frozen=True)
class Batch:
    """Some sequences of one source, between two layers."""

    source: int
    first: int  # of the source's sequences
    ids: Tensor  # [sequences, length]
    mask: Tensor  # [sequences, length], true where there is no padding
    is_padded: bool
    outputs: tuple[Held | None, ...] = ()  # of the last layer that ran
    is_finite: Tensor | None = None

    @property
    def hidden(self) -> Tensor:
        """The residual stream: [sequences, length, D]."""
        assert self.outputs[0] is not None
        return self.outputs[0].get().to(self.ids.device)


class LayerRunner:
    """Layers are read from safetensors when they are needed, and stay loaded if the whole model fits."""

    def __init__(self, weights: Weights, compute: Compute, scratch: Path) -> None:
        self.weights, self.compute, self.scratch = weights, compute, scratch
        self.is_resident = compute.holds(weights.layout.parameters)
        self.depth = weights.architecture.depth
        self._shell = Shell(weights, compute)
        self._templates = {weights.architecture.experts: self._shell.templates}
        self._resident: dict[int, nn.Module] = {}
        spare = compute.memory_bytes - max(map(self._size_bytes, self._shell.templates))
        self.shelf = Shelf(_ACTIVATIONS_SHARE * max(0, spare), scratch)

    def waves(self, sources: Sequence[Tokens]) -> Iterator[list[Batch]]:
        """Lots of batches, each to be taken through every layer before the next.

        A model that doesn't fit is read once for each lot, so it gets one, whose activations may spill to disk.
        """
        by_source = [self.batches(tokens, source) for source, tokens in enumerate(sources)]
        if not self.is_resident:
            yield [batch for batches in by_source for batch in batches]
            return
        token_bytes = self.weights.architecture.text_config.hidden_size * self.compute.dtype.itemsize
        for batches in by_source:
            size = max(1, int(_WAVE_SHARE * self.compute.memory_bytes / token_bytes / batches[0].ids.numel()))
            yield from (batches[start : start + size] for start in range(0, len(batches), size))

    def batches(self, tokens: Tokens, source: int = 0) -> list[Batch]:
        batches, first, device = [], 0, self.compute.device
        for own in tokens.split(self.compute.batch_tokens):
            mask = own.attention_mask.bool()
            batches.append(Batch(source, first, own.input_ids.to(device), mask.to(device), not mask.all()))
            first += len(own)
        return batches

    def through(self, index: int, layer: nn.Module, batch: Batch) -> Batch:
        # Copied, since a layer may write to its input.
        device = self.compute.device
        before = tuple(None if held is None else held.get().to(device, copy=True) for held in batch.outputs)
        outputs = self._shell.run_layer(index, layer, batch.ids, batch.mask.long() if batch.is_padded else None, before)
        assert outputs[0] is not None
        is_finite = (outputs[0].flatten(2).isfinite().all(-1) | ~batch.mask).all()
        held = tuple(None if tensor is None else self.shelf.put(tensor) for tensor in outputs)
        return replace(batch, outputs=held, is_finite=is_finite)

    def advance(self, index: int, layer: nn.Module, batches: list[Batch], done: Callable[[int], object] = int) -> None:
        """Take each batch through the layer, in place. `done` is told how many more sequences have passed."""
        for place, batch in enumerate(batches):
            batches[place] = self.through(index, layer, batch)
            done(len(batch.ids))
        self.check_finite(index, batches)

    def layer(self, index: int) -> nn.Module:
        layer = self._resident.get(index) or self.build_layer(index)
        if self.is_resident:
            self._resident[index] = layer
        return layer

    def build_layer(self, index: int, experts: ExpertWeights | None = None) -> nn.Module:
        """A new decoder layer, with `experts` in place of its own if given."""
        weights, architecture, device = self.weights, self.weights.architecture, self.compute.device
        count = len(experts["router"]) if experts else architecture.experts
        if count not in self._templates:
            self._templates[count] = weightless_model(weights, self.compute, count).get_submodule(architecture.stack)
        layer = copy.deepcopy(self._templates[count][index])
        prefix = f"{architecture.stack}.{index}."
        dtypes = {
            name: loaded_dtype(self._shell.model, prefix + name, t.dtype) for name, t in layer.state_dict().items()
        }
        self._check_room(index, layer)
        others = (
            (name.removeprefix(prefix), tensor) for name, tensor in weights.others(lambda n: n.startswith(prefix))
        )
        state = {name: tensor.to(device, dtypes[name]) for name, tensor in others}
        for role, tensor in architecture.tensors.items() if index in architecture.moe_layers else ():
            dtype = dtypes[tensor.name]
            given = experts and architecture.loaded_form(role, experts[role]).to(device, dtype).contiguous()
            state[tensor.name] = given if isinstance(given, Tensor) else weights.loaded(index, role, device, dtype)
        assign(layer, state, device)
        return layer

    def experts_of(self, layer: nn.Module) -> Any:
        """The module that calls the experts seam."""
        return layer.get_submodule(self.weights.architecture.experts_path)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._shell.logits(hidden)

    def check_finite(self, index: int, batches: list[Batch]) -> None:
        if not torch.stack([batch.is_finite for batch in batches if batch.is_finite is not None]).all():
            raise WinnowError(
                f"Layer {index} of {self.weights.folder} gives NaN or infinity in {self.compute.dtype_name}. "
                "Try dtype=float32; if that fails too, the weights are damaged."
            )

    def _size_bytes(self, layer: nn.Module) -> int:
        return sum(tensor.numel() for tensor in layer.parameters()) * self.compute.dtype.itemsize

    def _check_room(self, index: int, layer: nn.Module) -> None:
        needed, compute = self._size_bytes(layer), self.compute
        if needed > compute.memory_bytes:
            raise WinnowError(
                f"max_memory_gb={compute.memory_bytes / 1e9:.3g}: layer {index} alone takes {needed / 1e9:.3g} GB in "
                f"{compute.dtype_name}. Raise it, or choose a `device` with more memory."
            )
