"""Save the layer runner's activations and partial results, and read them back a piece at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from winnow.engine.offload import Offloaded, OffloadStore
from winnow.errors import WinnowError
from winnow.model.tensors.shards import Pending
from winnow.model.tensors.snapshot import delete_snapshot, snapshot_record, snapshot_tensors, write_snapshot
from winnow.store.files import WriteFault
from winnow.store.saves import Saves, log_unusable

_SINGLE_FILE = "runner.safetensors"  # an earlier Winnow's save, which may be too large to map


def offer_progress(saves: Saves, tensors: Mapping[str, Tensor | Offloaded], record: dict[str, Any]) -> None:
    """Save the tensors and the record, if it is time for a save of their size."""

    def pending(tensor: Tensor | Offloaded) -> Pending:
        if isinstance(tensor, Tensor):
            return Pending.of(tensor)
        return Pending(tensor.dtype, tensor.shape, lambda: [tensor.get()])

    waiting = {name: pending(tensor) for name, tensor in tensors.items()}
    saves.offer(lambda folder: write_snapshot(folder, waiting, record), sum(t.size_bytes for t in waiting.values()))


def read_progress(folder: Path, mode: str, offload: OffloadStore) -> tuple[dict[str, Offloaded], dict[str, Any]]:
    """Return the saved tensors, now in the store, and the record. A save that is of no use in `mode` is deleted."""
    if (folder / _SINGLE_FILE).exists():
        log_unusable("an earlier Winnow saved it in one file")
        (folder / _SINGLE_FILE).unlink()
    try:
        record = snapshot_record(folder)
        if record and record["mode"] == mode:
            return {name: offload.put(tensor) for name, tensor in snapshot_tensors(folder)}, record
        if record:
            log_unusable(f"that attempt ran in {record['mode']}, and this one runs in {mode}")
    except WriteFault:  # the scratch folder is at fault, and the save is sound
        raise
    except (OSError, WinnowError) as error:
        log_unusable(error)
    delete_snapshot(folder)
    return {}, {}
