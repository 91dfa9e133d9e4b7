"""Take the calibration data through a model a layer at a time, quantising each layer on the way."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from torch import Tensor

from winnow.engine.batch import stored_streams, with_streams
from winnow.engine.offload import Offloaded
from winnow.engine.quantise_memory import quantise_demand
from winnow.engine.runner import LayerRunner
from winnow.prune.methods.calibration import Weighted
from winnow.prune.refit.layers import Streams, refit_loaded_layer
from winnow.quantise.layer import Packed, fit_layer
from winnow.quantise.targets import Targets
from winnow.store.saves import Saves, log_unusable

log = logging.getLogger(__name__)


def fit_layers(
    runner: LayerRunner,
    targets: Targets,
    parts: Sequence[Weighted],
    original: LayerRunner | None,
    saves: Saves,
    unwritten: int,
) -> Iterator[tuple[int, Packed]]:
    """Yield each layer since the last save: its index and its stored tensors.

    Each layer sees the stream that the quantised layers before it give. With an `original`, its experts' down
    projections are first refitted to the original's stream, on the first part and checked on the second.
    A save beyond `unwritten`, the first layer whose tensors the caller lacks, is not used.
    """
    count, length = sum(part.tokens.input_ids.numel() for part in parts), parts[0].tokens.input_ids.shape[1]
    layouts = runner.weights.layout, original.weights.layout if original else None
    runner.prepare(
        quantise_demand(layouts[0], runner.compute.dtype.itemsize, targets.format.name, count, length, layouts[1])
    )
    if original:
        original.offload = runner.offload  # one budget covers both models' streams
    saved, record = runner.resume(saves)
    if record.get("reached", 0) > unwritten:
        log_unusable(f"the file of layer {unwritten} is gone")
        saves.clear()
        saved, record = {}, {}
    quantised = [list(runner.batches(part.tokens)) for part in parts]
    originals = [list(batches) for batches in quantised] if original else []
    restored = iter(with_streams([batch for batches in quantised + originals for batch in batches], saved))
    for batches in quantised + originals:
        batches[:] = islice(restored, len(batches))
    del restored
    calibration = [(batches, part.weights) for batches, part in zip(quantised, parts, strict=True)]

    def to_save(reached: int) -> dict[str, Offloaded | Tensor]:
        streams = quantised + originals if reached < runner.depth else []
        return stored_streams([batch for batches in streams for batch in batches])

    def refit(original: LayerRunner, index: int) -> None:
        streams = [Streams(theirs, *ours) for theirs, ours in zip(originals, calibration, strict=True)]
        fit = refit_loaded_layer(runner, original, index, layers[index], streams)
        log.info("Layer %d: ridge %s leaves %s of the error", index, fit.strength, fit.error_share)

    for index in range(record.get("reached", 0), runner.depth):
        layers = runner.layers(range(index, index + 1))
        before_down = partial(refit, original, index) if original else None
        yield index, fit_layer(runner, targets, index, layers[index], calibration, before_down)
        for batches in quantised if index + 1 < runner.depth else ():
            runner.advance(layers, batches)
        layers.clear()
        if original and index not in layouts[0].moe_layers:
            layers[index] = original.build_layer(index)
            for batches in originals:
                original.advance(layers, batches)
            layers.clear()
        runner.offer_save(saves, partial(to_save, index + 1), reached=index + 1)
    runner.log_peaks()
