"""Store a refit's replacement tensors, in one file per layer.

Each file is a valid shard of the smaller checkpoint, so a sharded checkpoint links to it and the disk holds those
tensors once.
"""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from winnow.model.architecture.expert_weights import ExpertWeights
from winnow.model.checkpoint.headers import tensor_names
from winnow.model.tensors.files import Pending, Shards, map_tensor, read_tensors, write_shard
from winnow.model.tensors.names import SINGLE_FILE
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.tensors import Entry, in_stored_form
from winnow.store.files import stamp, whole_file

log = logging.getLogger(__name__)


def refit_file(folder: Path, layer: int) -> Path:
    """Return the file that holds a layer's replacement tensors, and the record of its fit."""
    return folder / f"model-refit-{layer:05}.safetensors"  # llama.cpp's converter looks for model*.safetensors


def write_refit_layer(planned: PlannedExperts, folder: Path, layer: int, tensors: ExpertWeights, **record: Any) -> None:
    """Write a layer's replacement tensors as the checkpoint will store them. There may be none."""
    stored = {name: pending for name, _, pending in in_stored_form(planned, {layer: tensors}, lambda _: tensors)}
    with whole_file(refit_file(folder, layer)) as partial:
        write_shard(partial, stored, {"format": "pt", "winnow": json.dumps(stamp(record))})


def refitted_tensors(planned: PlannedExperts) -> Iterator[Entry]:
    """Yield the refit's tensors, each with the checkpoint's shard that it goes into."""
    if (folder := planned.refit_folder) is None:
        return

    def pending(path: Path, name: str, tensor: Tensor) -> Pending:
        return Pending(tensor.dtype, tuple(tensor.shape), lambda: [map_tensor(path, name)])

    # Where there is a file of this name, transformers reads no other.
    is_single = any(header.shard == SINGLE_FILE for header in planned.source.headers.values())
    for layer in planned.plan.layers:
        path = refit_file(folder, layer)
        shard = SINGLE_FILE if is_single else path.name
        yield from ((name, shard, pending(path, name, tensor)) for name, tensor in read_tensors(path)[0].items())


def link_refit_shards(planned: PlannedExperts, shards: Shards, draft: Path) -> list[Path]:
    """Hard-link the refit's files that are among `shards` into `draft`, and return those that must be copied."""
    if planned.refit_folder is None:
        return []
    unlinked = []
    for file in (refit_file(planned.refit_folder, layer) for layer in planned.plan.layers):
        # A source that was itself refitted has shards of these names, even for layers that this refit left alone.
        if file.name in shards and tensor_names(file) == shards[file.name].keys():
            (draft / file.name).unlink(missing_ok=True)
            try:
                (draft / file.name).hardlink_to(file.resolve())
            except OSError as error:
                log.info("Copying %s, since it can't be linked (%s)", file.name, error)
                unlinked.append(file)
    return unlinked
