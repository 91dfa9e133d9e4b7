"""Run a whole refit into a folder, going on from the layers that are already there."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from winnow.engine.runner import LayerRunner
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.refit_files import refit_file, write_refit_layer
from winnow.prune.methods.calibration import Weighted, split_sequences
from winnow.prune.refit.layers import refit_layers
from winnow.store.files import read_tensor_record
from winnow.store.saves import Saves


def write_refit(
    runner: LayerRunner,
    planned: PlannedExperts,
    sources: Sequence[Weighted],
    folder: Path,
    saves: Saves,
    *,
    refit_tokens: int,
    seed: int,
    description: str = "refit",
) -> dict[str, Any]:
    """Write each layer's replacement tensors, and return the record of the fit."""
    fitting, checking = split_sequences(sources, refit_tokens, seed)
    layers = sorted(planned.plan.layers)
    unwritten = next((index for index in layers if not refit_file(folder, index).exists()), None)
    for index, tensors, fit in refit_layers(runner, planned, fitting, checking, saves, description, unwritten):
        write_refit_layer(planned, folder, index, tensors, ridge=fit.strength, error_share=fit.error_share)
        del tensors  # before the next layer needs their room
    return {
        "fitting_tokens": fitting.tokens.count,
        "checking_tokens": checking.tokens.count,
        "dtype": runner.compute.dtype_name,
        "layers": {index: read_tensor_record(refit_file(folder, index)) for index in layers},
    }
