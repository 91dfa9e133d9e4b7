"""Run a checkpoint's decoder layers in transformers' stock classes: all at once if they fit, and else one at a time."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from winnow.architecture.expert_weights import ExpertWeights
from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.formats.weights import Weights
from winnow.runtime.batch import Batch
from winnow.runtime.batching import Shape, with_batch
from winnow.runtime.compute import Compute
from winnow.runtime.devices import is_out_of_memory, mark_step
from winnow.runtime.offload import OffloadStore
from winnow.runtime.partial_model import Outputs, PartialModel, assign, loaded_dtype, weightless_model
from winnow.saves import Saves
from winnow.tensors.files import read_tensors, write_tensors

log = logging.getLogger(__name__)

Layers = Mapping[int, nn.Module]  # consecutive ones, by index

_STREAM_SHARE = 0.25  # of the memory that a layer leaves; beyond it, the residual stream goes to disk
_SAVED = "runner.safetensors"


class LayerRunner:
    """Layers are read from safetensors when they are needed, and stay loaded if the whole model fits."""

    def __init__(self, weights: Weights, compute: Compute, scratch: Path, sequence_length: int = 2048) -> None:
        self.weights, self.scratch, self.depth = weights, scratch, weights.architecture.depth
        self.is_resident = compute.holds(weights.layout.parameters)
        self._partial_model = PartialModel(weights, compute)
        self._templates = {weights.architecture.experts: self._partial_model.templates}
        self._resident: dict[int, nn.Module] = {}
        largest = max(_size_bytes(layer, compute) for layer in self._partial_model.templates)
        loaded = weights.layout.parameters * compute.dtype.itemsize if self.is_resident else largest
        shape = Shape.of(weights.architecture.model, weights.layout.routing.top_k)
        self.compute = with_batch(compute, shape, loaded, sequence_length)
        self._most_tokens: int | None = None  # in a forward pass, once memory has run out
        self.offload = OffloadStore(_STREAM_SHARE * max(0, compute.memory_bytes - largest), scratch)

    @property
    def layer_groups(self) -> list[range]:
        """The layers that are loaded together."""
        return [range(self.depth)] if self.is_resident else [range(index, index + 1) for index in range(self.depth)]

    def batch_groups(self, sources: Sequence[Tokens]) -> Iterator[list[Batch]]:
        """Lots of batches, each to be taken through every stretch before the next.

        A model that doesn't fit is read once for each lot, so it gets one, whose activations may spill to disk.
        """
        batches = (batch for source, tokens in enumerate(sources) for batch in self.batches(tokens, source))
        return ([batch] for batch in batches) if self.is_resident else filter(None, [list(batches)])

    def batches(self, tokens: Tokens, source: int = 0) -> Iterator[Batch]:
        first, device = 0, self.compute.device
        for own in tokens.split(self.compute.batch_tokens) if len(tokens) else ():
            mask = own.attention_mask.bool()
            yield Batch(source, first, own.input_ids.to(device), mask.to(device), not mask.all())
            first += len(own)

    def through(self, layers: Layers, batch: Batch) -> Batch:
        device, finite = self.compute.device, []

        def check(outputs: Outputs) -> None:
            assert outputs[0] is not None
            finite.append((outputs[0].flatten(2).sum(-1, dtype=torch.float32).isfinite() | ~batch.mask).all())
            mark_step(device)

        # Copied, since a layer may write to its input.
        before = tuple(None if held is None else held.get().to(device, copy=True) for held in batch.outputs)
        outputs = self._partial_model.run_layers(
            layers, batch.ids, batch.mask.long() if batch.is_padded else None, before, check
        )
        held = tuple(None if tensor is None else self.offload.put(tensor) for tensor in outputs)
        return replace(batch, outputs=held, is_finite=torch.stack(finite))

    def in_pieces(self, step: Callable[[Batch], Batch], batch: Batch) -> Batch:
        """`step(batch)`, in ever smaller pieces while memory runs out. A step that fails must change nothing."""
        done, start, (sequences, length) = list[Batch](), 0, batch.ids.shape
        while start < sequences:
            count = min(sequences - start, max(1, self._most_tokens // length) if self._most_tokens else sequences)
            try:
                done.append(step(batch if count == sequences else batch.piece(start, count)))
                start += count
            except Exception as error:
                if not is_out_of_memory(error) or count == 1:
                    raise
                self._most_tokens = count // 2 * length
                log.warning("Out of memory: going on with %d tokens a batch", self._most_tokens)
        return done[0] if len(done) == 1 else batch.from_pieces(done, self.offload)

    def advance(
        self,
        layers: Layers,
        batches: list[Batch],
        done: Callable[[int], object] = int,
        step: Callable[[Batch], Batch] | None = None,
    ) -> None:
        """Take each batch through the layers, in place, or through a `step` that does. `done` counts layers passed."""
        for place, batch in enumerate(batches):
            batches[place] = self.in_pieces(step or partial(self.through, layers), batch)
            done(len(batch.ids) * len(layers))
        is_finite = torch.stack([batch.is_finite for batch in batches if batch.is_finite is not None]).all(0).tolist()
        if not all(is_finite):
            raise WinnowError(
                f"Layer {min(layers) + is_finite.index(False)} of {self.weights.folder} gives NaN or infinity in "
                f"{self.compute.dtype_name}. Try dtype=float32; if that fails too, the weights are damaged."
            )

    def save(self, folder: Path, tensors: Mapping[str, Any], **record: Any) -> None:
        write_tensors(folder / _SAVED, tensors, mode=self._mode, batch_tokens=self.compute.batch_tokens, **record)

    def resume(self, saves: Saves) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """What `save` was last given, if this runner can go on from it. Batches are then cut as they were."""
        with suppress(OSError, WinnowError):
            tensors, record = read_tensors(saves.folder / _SAVED) if saves.folder else ({}, {})
            if record.get("mode") == self._mode:
                self._most_tokens = self.compute.batch_tokens
                self.compute = replace(self.compute, batch_tokens=record["batch_tokens"])
                log.info("Going on from %s", record["reached"])
                return tensors, record
        return {}, {}

    @property
    def _mode(self) -> str:
        return f"{self.compute.dtype_name}, {'whole' if self.is_resident else 'a layer at a time'}"

    def layers(self, stretch: range) -> dict[int, nn.Module]:
        return {index: self.layer(index) for index in stretch}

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
            name: loaded_dtype(self._partial_model.model, prefix + name, t.dtype)
            for name, t in layer.state_dict().items()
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
        return self._partial_model.logits(hidden)

    def _check_room(self, index: int, layer: nn.Module) -> None:
        needed, compute = _size_bytes(layer, self.compute), self.compute
        if needed > compute.memory_bytes:
            raise WinnowError(
                f"max_memory_gb={compute.memory_bytes / 1e9:.3g}: layer {index} alone takes {needed / 1e9:.3g} GB in "
                f"{compute.dtype_name}. Raise it, or choose a `device` with more memory."
            )


def _size_bytes(layer: nn.Module, compute: Compute) -> int:
    return sum(tensor.numel() for tensor in layer.parameters()) * compute.dtype.itemsize
