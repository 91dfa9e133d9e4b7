"""Sweep calibration tokens through a model, and write the importance matrix that `llama-quantize` reads."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from winnow.data.tokens import Tokens
from winnow.engine.batch import Batch
from winnow.engine.resume import Totals
from winnow.engine.runner import LayerRunner
from winnow.engine.sweep import sweep
from winnow.errors import WinnowError
from winnow.quantise.llama_cpp.importance_entries import importance_entries
from winnow.quantise.llama_cpp.importance_file import write_importance_file
from winnow.quantise.llama_cpp.outline import read_outline
from winnow.quantise.llama_cpp.squares import summing_squares
from winnow.quantise.memory import importance_budget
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
    sums = squared_inputs(runner, sources, saves, description)
    sequences, length = sum(len(t) for t, _ in sources), max(t.input_ids.shape[1] for t, _ in sources)
    write_importance_file(path, importance_entries(runner.weights.map, outline, sums), sequences, length)


def squared_inputs(
    runner: LayerRunner, sources: Sequence[tuple[Tokens, float]], saves: Saves | None, description: str
) -> dict[str, Tensor]:
    """Return the weighted sums of `summing_squares` over all batches, in float64 on the host."""
    sums: dict[str, Tensor] = {}

    def keep(batch: Batch, parts: dict[str, Tensor]) -> None:
        joined = torch.cat([part.flatten() for part in parts.values()]).cpu()  # in one copy
        for (name, part), flat in zip(parts.items(), joined.split([p.numel() for p in parts.values()]), strict=True):
            sums[name] = sums.get(name, 0) + flat.view(part.shape).double() * sources[batch.source][1]

    tokens, totals = [tokens for tokens, _ in sources], Totals(sums.copy, sums.update)
    for step in sweep(runner, tokens, importance_budget, description, saves, totals=totals):
        step.advance(partial(summing_squares, step), keep)
    return sums
