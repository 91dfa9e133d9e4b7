"""Load a checkpoint's decoder layers and run batches through them, within a memory budget."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from winnow.data.tokens import Tokens
from winnow.engine.batch import Batch
from winnow.engine.budget import Budget, Demand, Footprint, Machine, make_budget
from winnow.engine.compute import Compute
from winnow.engine.devices import is_out_of_memory, mark_step
from winnow.engine.layers import LayerLoader
from winnow.engine.offload import OffloadStore
from winnow.engine.partial_model import Outputs, PartialModel
from winnow.model.architecture.expert_weights import ExpertWeights
from winnow.model.architecture.layout import Layout
from winnow.model.checkpoint.weights import Weights

log = logging.getLogger(__name__)

Layers = Mapping[int, nn.Module]  # consecutive ones, by index
# Hooks the layers while a batch runs, and yields what they fill in. It is entered again if memory runs out.
Watch = Callable[[Batch], AbstractContextManager[Any]]
# Gets a batch, or a piece of one, once it has passed, with what was seen. So a pass that fails counts for nothing.
Keep = Callable[[Batch, Any], object]


class LayerRunner:
    """A runner holds one model for a sweep. Until it follows a stage's budget, it has that of a plain forward pass."""

    def __init__(self, weights: Weights, compute: Compute, scratch: Path, sequence_length: int = 2048) -> None:
        self.weights, self.scratch, self.depth = weights, scratch, weights.architecture.depth
        self.offload = OffloadStore(0, scratch, device=compute.device)
        self._given = self.compute = compute
        self._most_tokens: int | None = None  # in a forward pass, once memory has run out
        self._partial_model = PartialModel(weights, compute)
        self._loader = LayerLoader(weights, compute, self._partial_model)
        self._resident: dict[int, nn.Module] = {}
        self._adopt(make_budget(weights.layout, compute.machine, Demand(0, sequence_length, Footprint(), Footprint())))

    def follow(self, budget: Callable[[Layout, Machine], Budget]) -> None:
        """Choose the batch, the layers that stay loaded and the room for activations, as a stage's budget says."""
        self._adopt(budget(self.weights.layout, self._given.machine))
        needs = self.budget.needs
        log.info(
            "Running in %s, with %d tokens a batch%s. That should take %.3g GB on %s and %.3g GB more on the host",
            *(self.mode, self.compute.batch_tokens, ", reading a layer ahead" if self._prefetches_layers else ""),
            *(needs.device_bytes / 1e9, self.compute.device, needs.host_bytes / 1e9),
        )

    def cut_batches_at(self, batch_tokens: int) -> None:
        """Cut batches as an earlier attempt did. Those that are larger than the budget's run in pieces."""
        self._most_tokens = self.compute.batch_tokens
        self.compute = replace(self.compute, batch_tokens=batch_tokens)

    @property
    def is_resident(self) -> bool:
        """Return whether all layers stay loaded."""
        return self.budget.needs.is_resident

    @property
    def mode(self) -> str:
        """Return how the model runs, in words. A save is of use only in the mode that made it."""
        return f"{self.compute.dtype_name}, {'with all layers loaded' if self.is_resident else 'a layer at a time'}"

    def batches(self, tokens: Tokens, source: int = 0) -> Iterator[Batch]:
        """Yield the tokens in batches that have passed no layer yet."""
        first = 0
        for part in tokens.split(self.compute.batch_tokens) if len(tokens) else ():
            yield Batch.of(source, first, part, self.compute.device)
            first += len(part)

    def through(self, layers: Layers, batch: Batch) -> Batch:
        """Return the batch as it is after the layers."""
        device, finite = self.compute.device, []

        def check(outputs: Outputs) -> None:
            assert outputs[0] is not None
            finite.append((outputs[0].flatten(2).sum(-1, dtype=torch.float32).isfinite() | ~batch.mask).all())
            mark_step(device)

        # Copied, since a layer may write to its input.
        before = tuple(None if stored is None else stored.copy_to(device) for stored in batch.outputs)
        outputs = self._partial_model.run_layers(
            layers, batch.ids, batch.mask.long() if batch.is_padded else None, before, check
        )
        after = tuple(None if tensor is None else self.offload.put_later(tensor) for tensor in outputs)
        return replace(batch, outputs=after, depth=max(layers) + 1, is_finite=torch.stack(finite))

    def in_pieces(self, layers: Layers, batch: Batch, watch: Watch = nullcontext, keep: Keep | None = None) -> Batch:
        """Return the batch as it is after the layers. It runs in ever smaller pieces while memory runs out."""
        done, start, (sequences, length) = list[Batch](), 0, batch.ids.shape
        while start < sequences:
            count = min(sequences - start, max(1, self._most_tokens // length) if self._most_tokens else sequences)
            try:
                piece = batch if count == sequences else batch.piece(start, count)
                with watch(piece) as seen:
                    done.append(self.through(layers, piece))
            except Exception as error:
                if not (is_out_of_memory(error) and self._make_room(count, length)):
                    raise
            else:
                if keep:
                    keep(done[-1], seen)
                start += count
            seen = None  # before the next piece needs its room
        return done[0] if len(done) == 1 else batch.from_pieces(done, self.offload)

    def prefetch(self, batch: Batch) -> None:
        """Begin to copy a batch's stream to the device."""
        if self._most_tokens is None or batch.ids.numel() <= self._most_tokens:  # else it runs in pieces
            for stored in filter(None, batch.outputs):
                self.offload.prefetch(stored)

    def layers(self, group: range) -> dict[int, nn.Module]:
        """Return a group's layers, and begin to read the next layer if there is room. Drop the last group first."""
        layers = {index: self.layer(index) for index in group}
        if self._prefetches_layers and group.stop < self.depth:
            self._loader.prefetch(group.stop)
        return layers

    def layer(self, index: int) -> nn.Module:
        """Return a decoder layer, which stays loaded if the model is resident."""
        layer = self._resident.get(index) or self._loader.take(index)
        if self.is_resident:
            self._resident[index] = layer
        return layer

    def build_layer(self, index: int, experts: ExpertWeights | None = None, unread: Collection[str] = ()) -> nn.Module:
        """Return a new decoder layer, as `LayerLoader.build` does."""
        return self._loader.build(index, experts, unread)

    def experts_of(self, layer: nn.Module) -> Any:
        """Return the module that calls transformers' experts interface."""
        return layer.get_submodule(self.weights.architecture.experts_path)

    @property
    def head(self) -> nn.Module:
        """Return the linear module that `logits` runs."""
        return self._partial_model.head

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the head's output for the last layer's: [T, D] -> [T, vocabulary]."""
        return self._partial_model.logits(hidden)

    def _adopt(self, budget: Budget) -> None:
        self.budget, self.compute = budget, replace(self._given, batch_tokens=budget.batch_tokens)
        self.offload.set_limits(budget.device_room, budget.host_room, budget.hot_bytes)
        self._prefetches_layers = budget.prefetches_layers
        self._most_tokens = None
        self._loader.drop_prefetched()
        if not self.is_resident:
            self._resident.clear()

    def _make_room(self, sequences: int, length: int) -> bool:
        """Ask less of the memory after a pass of that size has run out of it. Return whether that was possible."""
        self._prefetches_layers = False
        had_prefetched = self._loader.drop_prefetched()
        if sequences > 1:
            self._most_tokens = sequences // 2 * length
            log.warning("Out of memory: going on with %d tokens a batch", self._most_tokens)
        elif had_prefetched:
            log.warning("Out of memory: going on without reading a layer ahead")
        return sequences > 1 or had_prefetched
