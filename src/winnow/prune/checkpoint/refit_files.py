"""Store a refit's replacement tensors, in one file per layer.

Each file is a valid shard of the smaller checkpoint, so a sharded checkpoint links to it and the disk holds those
tensors once.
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
from winnow.model.tensors.files import Pending, Shards, read_tensors, write_shard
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

    @lru_cache(1)
    def load(layer: int) -> dict[str, Tensor]:
        return read_tensors(refit_file(folder, layer))[0]

    def pending(layer: int, name: str) -> Pending:
        return Pending(load(layer)[name].dtype, tuple(load(layer)[name].shape), lambda: [load(layer)[name]])

    # Where there is a file of this name, transformers reads no other.
    is_single = any(header.shard == SINGLE_FILE for header in planned.source.headers.values())
    for layer in planned.plan.layers:
        shard = SINGLE_FILE if is_single else refit_file(folder, layer).name
        yield from ((name, shard, pending(layer, name)) for name in load(layer))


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
