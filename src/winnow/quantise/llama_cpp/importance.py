"""Take calibration tokens through the layer runner, and write the importance matrix that `llama-quantize` reads."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from winnow.data.tokens import Tokens
from winnow.engine.batch import Batch, stored_streams, with_streams
from winnow.engine.devices import CPU
from winnow.engine.importance_memory import importance_demand
from winnow.engine.offload import Offloaded
from winnow.engine.runner import LayerRunner
from winnow.errors import WinnowError
from winnow.progress import progress
from winnow.quantise.llama_cpp.importance_entries import importance_entries
from winnow.quantise.llama_cpp.importance_file import write_importance_file
from winnow.quantise.llama_cpp.outline import read_outline
from winnow.quantise.llama_cpp.squares import summing_squares
from winnow.store.saves import Saves


def write_importance(
    runner: LayerRunner,
    sources: Sequence[tuple[Tokens, float]],
    path: Path,
    saves: Saves | None = None,
    gguf_converter: str | Path | None = None,
    description: str = "importance",
) -> None:
    """Write the importance matrix of the runner's checkpoint. Each source's tokens count as often as its weight says.

    The converter is asked for the names of the matrices.
    """
    sources = [(tokens, weight) for tokens, weight in sources if weight > 0 and tokens.count]
    if not sources:
        raise WinnowError("An importance matrix needs calibration tokens. Check `dataset` and `source_weights`.")
    outline = read_outline(runner.weights.map, gguf_converter, runner.weights.folder)
    sequences, length = sum(len(t) for t, _ in sources), max(t.input_ids.shape[1] for t, _ in sources)
    count = sum(tokens.input_ids.numel() for tokens, _ in sources)
    runner.prepare(importance_demand(runner.weights.layout, runner.compute.dtype.itemsize, count, length))
    with progress(description, runner.depth * sequences) as bar:
        sums = squared_inputs(runner, sources, saves or Saves(), bar.update)
    runner.log_peaks()
    write_importance_file(path, importance_entries(runner.weights.map, outline, sums), sequences, length)


def squared_inputs(
    runner: LayerRunner, sources: Sequence[tuple[Tokens, float]], saves: Saves, advance: Callable[[int], object]
) -> dict[str, Tensor]:
    """Return the weighted sums of `summing_squares` over all batches, in float64 on the host."""
    saved, record = runner.resume(saves)
    reached = tuple(record.get("reached", (0, 0)))  # a group of batches, and the layers that it has passed
    sums = {name: saved.pop(name).copy_to(CPU) for name in list(saved) if not name.startswith("stream.")}

    def measure(layers: dict[int, nn.Module], batch: Batch) -> Batch:
        with summing_squares(runner.weights.architecture, layers, batch) as parts:
            passed = runner.through(layers, batch)
        # Only now, so that a batch which fails counts for nothing.
        joined = torch.cat([part.flatten() for part in parts.values()]).cpu()  # in one copy
        for (name, part), flat in zip(parts.items(), joined.split([p.numel() for p in parts.values()]), strict=True):
            sums[name] = sums.get(name, 0) + flat.view(part.shape).double() * sources[batch.source][1]
        return passed

    def to_save(batches: list[Batch]) -> dict[str, Offloaded | Tensor]:
        return {**stored_streams(batches), **sums}

    for number, batches in enumerate(runner.batch_groups([tokens for tokens, _ in sources])):
        if number == reached[0]:
            batches[:] = with_streams(batches, saved)
        for group in runner.layer_groups:
            if (number, group.stop) <= reached:
                advance(len(group) * sum(len(batch.ids) for batch in batches))
                continue
            layers = runner.layers(group)
            runner.advance(layers, batches, advance, partial(measure, layers))
            del layers  # before the next are read
            unfinished = batches if group.stop < runner.depth else []
            runner.offer_save(saves, partial(to_save, unfinished), reached=(number, group.stop))
    return sums
