"""Store a refit's replacement tensors, in one file per layer.

Each file is a valid shard of the smaller checkpoint, so a sharded checkpoint links to it and the disk holds those
tensors once. Files of the older form, which hold tensors by role, are still read.
"""

import json
import logging
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import Tensor

from winnow.model.architecture.expert_weights import ExpertWeights
from winnow.model.checkpoint.headers import tensor_names
from winnow.model.tensors.files import read_tensors
from winnow.model.tensors.names import SINGLE_FILE
from winnow.model.tensors.shards import Pending, Shards, write_shard
from winnow.prune.checkpoint.apply import PlannedExperts, refit_file
from winnow.prune.checkpoint.tensors import Entry, in_stored_form
from winnow.store.files import read_tensor_record, stamp, whole_file

log = logging.getLogger(__name__)


def write_refit_layer(planned: PlannedExperts, folder: Path, layer: int, tensors: ExpertWeights, **record: Any) -> None:
    """Write a layer's replacement tensors as the checkpoint will store them. There may be none."""
    stored = {name: pending for name, _, pending in in_stored_form(planned, {layer: tensors}, lambda _: tensors)}
    with whole_file(_shard_file(folder, layer)) as partial:
        write_shard(partial, stored, {"format": "pt", "winnow": json.dumps(stamp(record))})
    refit_file(folder, layer).unlink(missing_ok=True)


def read_refit_record(folder: Path, layer: int) -> dict[str, Any]:
    """Return the record that was written with a layer's tensors."""
    return read_tensor_record(_layer_file(folder, layer))


def has_refit_layer(folder: Path, layer: int) -> bool:
    """Return whether the layer has been written, in either form."""
    return _layer_file(folder, layer).exists()


def refitted_tensors(planned: PlannedExperts) -> Iterator[Entry]:
    """Yield the refit's tensors, each with the checkpoint's shard that it goes into."""
    if (folder := planned.refit_folder) is None:
        return

    @lru_cache(1)
    def load(layer: int) -> dict[str, Tensor]:
        return read_tensors(_layer_file(folder, layer))[0]

    def pending(layer: int, name: str) -> Pending:
        return Pending(load(layer)[name].dtype, tuple(load(layer)[name].shape), lambda: [load(layer)[name]])

    roles = {layer: list(load(layer)) for layer in planned.plan.layers if refit_file(folder, layer).exists()}
    yield from in_stored_form(planned, roles, load)
    # Where there is a file of this name, transformers reads no other.
    is_single = any(header.shard == SINGLE_FILE for header in planned.source.headers.values())
    for layer in planned.plan.layers.keys() - roles.keys():
        shard = SINGLE_FILE if is_single else _shard_file(folder, layer).name
        yield from ((name, shard, pending(layer, name)) for name in load(layer))


def link_refit_shards(planned: PlannedExperts, shards: Shards, draft: Path) -> list[Path]:
    """Hard-link the refit's files that are among `shards` into `draft`, and return those that must be copied."""
    if planned.refit_folder is None:
        return []
    unlinked = []
    for file in (_layer_file(planned.refit_folder, layer) for layer in planned.plan.layers):
        # A source that was itself refitted has shards of these names, even for layers that this refit left alone.
        if file.name in shards and tensor_names(file) == shards[file.name].keys():
            (draft / file.name).unlink(missing_ok=True)
            try:
                (draft / file.name).hardlink_to(file.resolve())
            except OSError as error:
                log.info("Copying %s, since it can't be linked (%s)", file.name, error)
                unlinked.append(file)
    return unlinked


def _shard_file(folder: Path, layer: int) -> Path:
    return folder / f"model-refit-{layer:05}.safetensors"  # llama.cpp's converter looks for model*.safetensors


def _layer_file(folder: Path, layer: int) -> Path:
    by_role = refit_file(folder, layer)
    return by_role if by_role.exists() else _shard_file(folder, layer)
