"""Run a whole refit into a folder, going on from the layers that are already there."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from winnow.engine.runner import LayerRunner
from winnow.progress import progress
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.refit_files import has_refit_layer, read_refit_record, write_refit_layer
from winnow.prune.methods.calibration import Weighted, split_sequences
from winnow.prune.refit.layers import refit_layers
from winnow.store.saves import Saves

log = logging.getLogger(__name__)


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
    if not has_refit_layer(folder, layers[0]):  # saved activations are useless without the layers before them
        saves.clear()
    with progress(description, len(layers)) as bar:
        for index, tensors, fit in refit_layers(runner, planned, fitting, checking, saves):
            write_refit_layer(planned, folder, index, tensors, ridge=fit.strength, error_share=fit.error_share)
            del tensors  # before the next layer needs their room
            log.info("Layer %d: ridge %s leaves %s of the error", index, fit.strength, fit.error_share)
            bar.update(layers.index(index) + 1 - bar.n)
    return {
        "fitting_tokens": fitting.tokens.count,
        "checking_tokens": checking.tokens.count,
        "dtype": runner.compute.dtype_name,
        "layers": {index: read_refit_record(folder, index) for index in layers},
    }
