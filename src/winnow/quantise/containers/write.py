"""Round a checkpoint and write its safetensors files into a folder, going on from the layers that are already there."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from winnow.engine.runner import LayerRunner
from winnow.model.checkpoint.headers import CONFIG, companion_files, shard_names
from winnow.model.checkpoint.weights import Weights
from winnow.model.tensors.files import Pending, Shards, shards_size, split_by_size, write_shard, write_shards
from winnow.progress import progress
from winnow.prune.methods.calibration import Weighted, split_sequences
from winnow.quantise.calibrated import round_layers
from winnow.quantise.containers.targets import Plain, Targets
from winnow.quantise.formats import find_format
from winnow.quantise.layer import GridRounder, Packed, round_layer
from winnow.store.files import check_free_space, copy_files, whole_file, write_text
from winnow.store.saves import Saves

_SHARD_BYTES = 5e9


def write_quantised(
    runner: LayerRunner,
    format: str,
    sources: Sequence[Weighted],
    folder: Path,
    saves: Saves,
    *,
    original: LayerRunner | None = None,
    most_tokens: int = 2**62,
    seed: int = 0,
    gpus: int | None = None,
    budget: int = 0,
    sensitivities: Mapping[str, float] | None = None,
    description: str = "quantise",
) -> dict[str, Any]:
    """Fill the folder with the runner's checkpoint in that format, and return a record of it.

    `sources` are tokens with weights, of which a seeded draw of `most_tokens` is used. `original` is as in
    `round_layers`. A format that reads no data uses neither.
    `gpus` is how many it should split over. A format that fills a budget spends it as the sensitivities say.
    """
    weights, row = runner.weights, find_format(format)
    targets = row.container.targets(weights.map, row, gpus)
    if row.fills_budget:
        assert sensitivities
        targets.spend(budget, sensitivities)
    parts = split_sequences(sources, most_tokens, seed) if row.reads_data else ()
    packed = Packed()  # of the layer that is being written
    files, shards = _lay_out(weights, targets, packed)
    folder.mkdir(parents=True, exist_ok=True)
    check_free_space(
        folder, shards_size({name: shard for name, shard in shards.items() if not (folder / name).exists()})
    )

    def write_layer(index: int, tensors: Packed) -> None:
        packed.update(tensors)
        with whole_file(folder / files[index]) as path:
            write_shard(path, shards[files[index]], {"format": "pt"})
        packed.clear()

    def unwritten() -> list[int]:
        return [index for index in sorted(files) if not (folder / files[index]).exists()]

    if parts:
        rounding = (partial(GridRounder, targets.matrices), parts, row.bits)
        for index, rounder in round_layers(
            runner, *rounding, saves, description, original, min(unwritten(), default=None)
        ):
            if rounder.packed:
                write_layer(index, rounder.packed)
            del rounder  # which holds its layer
    left = unwritten()  # with data, only those beyond the decoder's layers
    with progress(description, len(left)) as bar:
        for index in left:
            write_layer(index, round_layer(weights, targets.matrices[index], index, runner.compute))
            bar.update()
    write_shards(folder, shards, description)
    copy_files(weights.folder, set(companion_files(weights.folder)) - {CONFIG, "README.md"}, folder)
    write_text(folder / CONFIG, json.dumps(targets.config(), indent=2, ensure_ascii=False) + "\n")
    layout = Weights(folder, weights.trusts_code).layout  # which checks every name and shape
    return {
        "format": format,
        **targets.record(),
        "model_type": layout.model_type,
        "runtimes": targets.runtimes,
        "calibration_tokens": sum(part.tokens.count for part in parts),
        "fitted_to_original": bool(parts and all(len(part.tokens) for part in parts)),
        "parameters": layout.parameters,
        "size_bytes": sum((folder / name).stat().st_size for name in shard_names(folder)),
        "unquantised": sorted({re.sub(r"\.\d+\.", ".*.", name) for name in targets.plain}),
    }


def _lay_out(weights: Weights, targets: Targets, packed: Packed) -> tuple[dict[int, str], Shards]:
    """Return each layer's file, and all files. A layer's tensors are taken from `packed` when it is written."""

    def quantised(name: str) -> list[Tensor]:
        return packed[name]

    def unquantised(plain: Plain) -> list[Tensor]:
        values = weights.read(plain.source)
        return [(values if plain.factor == 1 else values.float() * plain.factor).to(plain.dtype)]

    layers, experts = sorted(targets.matrices), weights.architecture.experts
    groups = [
        {
            name: Pending(dtype, shape, partial(quantised, name))
            for matrix in targets.matrices[index]
            for expert in range(matrix.copies(experts))
            for name, (dtype, shape) in matrix.stored(expert, experts).items()
        }
        for index in layers
    ]
    rest = {
        name: Pending(plain.dtype, plain.shape, partial(unquantised, plain)) for name, plain in targets.plain.items()
    }
    groups += split_by_size(rest, _SHARD_BYTES)
    shards = {f"model-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}
    return dict(zip(layers, shards, strict=False)), shards
