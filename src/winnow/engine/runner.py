"""Take tokens through a checkpoint's decoder layers, which are loaded all at once or one at a time."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from winnow.data.tokens import Tokens
from winnow.engine.batch import Batch
from winnow.engine.budget import Demand, Footprint, make_budget
from winnow.engine.compute import Compute
from winnow.engine.devices import is_out_of_memory, mark_step
from winnow.engine.layers import LayerLoader
from winnow.engine.offload import Offloaded, OffloadStore
from winnow.engine.partial_model import Outputs, PartialModel
from winnow.engine.resume import offer_progress, read_progress
from winnow.errors import WinnowError
from winnow.model.architecture.expert_weights import ExpertWeights
from winnow.model.checkpoint.weights import Weights
from winnow.store.saves import Saves

log = logging.getLogger(__name__)

Layers = Mapping[int, nn.Module]  # consecutive ones, by index


class LayerRunner:
    """A runner takes batches through decoder layers, within a memory budget.

    Each stage begins with `prepare`. Until then, the budget is that of a plain forward pass.
    """

    def __init__(self, weights: Weights, compute: Compute, scratch: Path, sequence_length: int = 2048) -> None:
        self.weights, self.scratch, self.depth = weights, scratch, weights.architecture.depth
        self.offload = OffloadStore(0, scratch, device=compute.device)
        self._given = self.compute = compute
        self._most_tokens: int | None = None  # in a forward pass, once memory has run out
        self._partial_model = PartialModel(weights, compute)
        self._loader = LayerLoader(weights, compute, self._partial_model)
        self._resident: dict[int, nn.Module] = {}
        self._follow_budget(Demand(0, sequence_length, streamed=Footprint(), resident=Footprint()))

    def prepare(self, demand: Demand) -> None:
        """Choose the batch, the layers that stay loaded and the room for activations, from what a stage needs."""
        self._follow_budget(demand)
        needs = self.budget.needs
        log.info(
            "Running in %s, with %d tokens a batch%s. That should take %.3g GB on %s and %.3g GB more on the host",
            *(self._mode, self.compute.batch_tokens, ", reading a layer ahead" if self._prefetches_layers else ""),
            *(needs.device_bytes / 1e9, self.compute.device, needs.host_bytes / 1e9),
        )

    def log_peaks(self) -> None:
        """Log the most that each tier has stored, and an accelerator's peak."""
        peaks = self.offload.peak_bytes
        log.info(
            "Stored activations peaked at %d bytes on the device, %d in host memory and %d on disk",
            *(peaks["device"], peaks["host"], peaks["disk"]),
        )
        if self.compute.device.type in ("cuda", "xpu"):
            peak = torch.accelerator.max_memory_allocated(self.compute.device)
            log.info("The memory in use on %s peaked at %d bytes", self.compute.device, peak)

    @property
    def is_resident(self) -> bool:
        """Return whether all layers stay loaded."""
        return self.budget.needs.is_resident

    @property
    def layer_groups(self) -> list[range]:
        """Return the groups of layers that are loaded together."""
        return [range(self.depth)] if self.is_resident else [range(index, index + 1) for index in range(self.depth)]

    def batch_groups(self, sources: Sequence[Tokens]) -> Iterator[list[Batch]]:
        """Yield groups of batches, each to be taken through all layers before the next.

        A model that is not resident is read once for each group, so all its batches form one.
        """
        batches = (batch for source, tokens in enumerate(sources) for batch in self.batches(tokens, source))
        return ([batch] for batch in batches) if self.is_resident else filter(None, [list(batches)])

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
        return replace(batch, outputs=after, is_finite=torch.stack(finite))

    def in_pieces(self, step: Callable[[Batch], Batch], batch: Batch) -> Batch:
        """Return `step(batch)`, in ever smaller pieces while memory runs out. A step that fails must change nothing."""
        done, start, (sequences, length) = list[Batch](), 0, batch.ids.shape
        while start < sequences:
            count = min(sequences - start, max(1, self._most_tokens // length) if self._most_tokens else sequences)
            try:
                done.append(step(batch if count == sequences else batch.piece(start, count)))
                start += count
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._prefetches_layers = False
                if self._loader.drop_prefetched() and count == 1:
                    log.warning("Out of memory: going on without reading a layer ahead")
                    continue
                if count == 1:
                    raise
                self._most_tokens = count // 2 * length
                log.warning("Out of memory: going on with %d tokens a batch", self._most_tokens)
        return done[0] if len(done) == 1 else batch.from_pieces(done, self.offload)

    def advance(
        self,
        layers: Layers,
        batches: list[Batch],
        done: Callable[[int], object] | None = None,
        step: Callable[[Batch], Batch] | None = None,
    ) -> None:
        """Take each batch through the layers, in place, or through a `step` that does.

        `done` is told how many sequences have passed through one more layer. While a batch runs, the next is fetched
        and the one before is stored.
        """
        for place in range(len(batches)):
            self._prefetch(batches[place + 1 : place + 2])
            batches[place] = self.in_pieces(step or partial(self.through, layers), batches[place])
            if done:
                done(len(batches[place].ids) * len(layers))
        self.offload.wait()
        is_finite = torch.stack([batch.is_finite for batch in batches if batch.is_finite is not None]).all(0).tolist()
        if not all(is_finite):
            raise WinnowError(
                f"Layer {min(layers) + is_finite.index(False)} of {self.weights.folder} gives NaN or infinity in "
                f"{self.compute.dtype_name}. Try dtype=float32; if that fails too, the weights are damaged."
            )

    def offer_save(self, saves: Saves, tensors: Callable[[], Mapping[str, Tensor | Offloaded]], **record: Any) -> None:
        """Save the tensors and the record for `resume`, if it is time. The record must say what has been `reached`."""
        if saves.is_due(self.budget.save_bytes):
            offer_progress(saves, tensors(), {"mode": self._mode, "batch_tokens": self.compute.batch_tokens, **record})

    def resume(self, saves: Saves) -> tuple[dict[str, Offloaded], dict[str, Any]]:
        """Return what was last saved, if this runner can go on from it. Batches are then cut as they were."""
        tensors, record = read_progress(saves.folder, self._mode, self.offload) if saves.folder else ({}, {})
        if record:
            self._most_tokens = self.compute.batch_tokens
            self.compute = replace(self.compute, batch_tokens=record["batch_tokens"])
            log.info("Going on from %s", record["reached"])
        return tensors, record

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

    def build_layer(self, index: int, experts: ExpertWeights | None = None) -> nn.Module:
        """Return a new decoder layer, with `experts` in place of the stored ones if given."""
        return self._loader.build(index, experts)

    def experts_of(self, layer: nn.Module) -> Any:
        """Return the module that calls transformers' experts interface."""
        return layer.get_submodule(self.weights.architecture.experts_path)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the head's output for the last layer's: [T, D] -> [T, vocabulary]."""
        return self._partial_model.logits(hidden)

    @property
    def _mode(self) -> str:
        return f"{self.compute.dtype_name}, {'with all layers loaded' if self.is_resident else 'a layer at a time'}"

    def _follow_budget(self, demand: Demand) -> None:
        self.budget = make_budget(self.weights.layout, self._given.machine, demand)
        self.compute = replace(self._given, batch_tokens=self.budget.batch_tokens)
        self.offload.set_limits(self.budget.device_room, self.budget.host_room, demand.streamed.hot)
        self._prefetches_layers = self.budget.prefetches_layers
        self._most_tokens = None
        self._loader.drop_prefetched()
        if not self.is_resident:
            self._resident.clear()

    def _prefetch(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            if self._most_tokens is None or batch.ids.numel() <= self._most_tokens:  # else it runs in pieces
                for stored in filter(None, batch.outputs):
                    self.offload.prefetch(stored)
