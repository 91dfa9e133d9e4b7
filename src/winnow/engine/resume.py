"""Save a sweep's streams and a stage's totals, and read them back a piece at a time."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from winnow.engine.batch import Batch
from winnow.engine.devices import CPU
from winnow.engine.offload import Offloaded
from winnow.engine.runner import LayerRunner
from winnow.errors import WinnowError
from winnow.model.tensors.files import Pending
from winnow.model.tensors.snapshot import delete_snapshot, snapshot_record, snapshot_tensors, write_snapshot
from winnow.store.files import WriteFault
from winnow.store.saves import Saves, log_unusable

log = logging.getLogger(__name__)

Streams = Sequence[list[Batch]]  # one for each model

_STREAM = "stream."
_FORM = 2  # of a save; a release that saved another laid its streams out differently
_RELEASED_FILE = "runner.safetensors"  # the save of release 0.2.0, which may be too large to map


class Totals(NamedTuple):
    """Reads and restores what a stage has added up so far, which is saved with the streams."""

    read: Callable[[], Mapping[str, Tensor]]
    restore: Callable[[dict[str, Tensor]], object]


class Resumable:
    """Keeps a sweep's place. It begins at the last save, and deletes one that it can't go on from."""

    def __init__(self, runner: LayerRunner, saves: Saves, totals: Totals | None, unwritten: int | None) -> None:
        self._runner, self._saves, self._totals = runner, saves, totals
        self._saved: dict[str, Offloaded] = {}
        self.reached = 0, 0  # a group of batches, and the layers that it has passed
        if saves.folder and (record := self._read(saves.folder, unwritten)):
            log.info("Going on from %s", record["reached"])
            self.reached = tuple(record["reached"])
            runner.cut_batches_at(record["batch_tokens"])
            if totals:
                names = [name for name in self._saved if not name.startswith(_STREAM)]
                totals.restore({name: self._saved.pop(name).copy_to(CPU) for name in names})

    def restore(self, batch_group: int, streams: Streams) -> None:
        """Give the batches their saved outputs, in place, if they are the group that was saved."""
        if batch_group != self.reached[0]:
            return
        count = sum(name.startswith(f"{_STREAM}0.") for name in self._saved)
        for prefix, batches, place in _named(streams):
            stored = (self._saved.pop(f"{prefix}{number}") for number in range(count))
            outputs = tuple(output if output.shape else None for output in stored)
            batches[place] = replace(batches[place], outputs=outputs, depth=self.reached[1])

    def offer_save(self, batch_group: int, depth: int, streams: Streams) -> None:
        """Save the totals and the streams, which have passed `depth` layers, if it is time for a save of their size."""
        runner = self._runner
        if not self._saves.is_due(runner.budget.save_bytes):
            return
        tensors = {
            f"{prefix}{number}": _pending(output)
            for prefix, batches, place in _named(streams if depth < runner.depth else [])
            for number, output in enumerate(batches[place].outputs)
        }
        tensors |= {name: Pending.of(total) for name, total in self._totals.read().items()} if self._totals else {}
        record = {"form": _FORM, "mode": runner.mode, "batch_tokens": runner.compute.batch_tokens}
        record["reached"] = batch_group, depth
        size_bytes = sum(tensor.size_bytes for tensor in tensors.values())
        self._saves.offer(lambda folder: write_snapshot(folder, tensors, record), size_bytes)

    def _read(self, folder: Path, unwritten: int | None) -> dict[str, Any] | None:
        """Put the saved tensors in the runner's store, and return the record."""
        if (folder / _RELEASED_FILE).exists():
            log_unusable("another release saved it")
            (folder / _RELEASED_FILE).unlink()
        try:
            if record := snapshot_record(folder):
                self._check(record, unwritten)
                self._saved = {name: self._runner.offload.put(tensor) for name, tensor in snapshot_tensors(folder)}
                return record
        except WriteFault:  # the scratch folder is at fault, and the save is sound
            raise
        except (OSError, WinnowError) as error:
            log_unusable(error)
        delete_snapshot(folder)
        return None

    def _check(self, record: dict[str, Any], unwritten: int | None) -> None:
        if record.get("form") != _FORM:
            raise WinnowError("another release saved it")
        if record["mode"] != self._runner.mode:
            raise WinnowError(f"that attempt ran in {record['mode']}, and this one runs in {self._runner.mode}")
        if unwritten is not None and record["reached"][1] > unwritten:
            raise WinnowError(f"the file of layer {unwritten} is gone")


def _named(streams: Streams) -> Iterator[tuple[str, list[Batch], int]]:
    """Yield the start of each batch's names in a save, with its stream and its place in that."""
    places = ((batches, place) for batches in streams for place in range(len(batches)))
    return ((f"{_STREAM}{number}.", *place) for number, place in enumerate(places))


def _pending(output: Offloaded | None) -> Pending:
    """Return a layer's output for a save. A scalar stands for None."""
    if output is None:
        return Pending.of(torch.tensor(False))
    return Pending(output.dtype, output.shape, lambda: [output.get()])
