"""Take calibration tokens through a model's decoder layers. This is the only loop over them.

The sweep loads the layers, carries the streams, reads ahead, shows progress, saves and resumes. A stage says what to
do at each step, and what to collect from each batch:

    for step in sweep(runner, sources, budget, "name"):
        step.advance(watch, keep)
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Self

import torch
from torch import nn

from winnow.data.tokens import Tokens
from winnow.engine.batch import Batch
from winnow.engine.budget import Budget
from winnow.engine.resume import Resumable, Totals
from winnow.engine.runner import Keep, LayerRunner, Watch
from winnow.errors import WinnowError
from winnow.progress import progress
from winnow.store.saves import Saves

log = logging.getLogger(__name__)


@dataclass
class Step:
    """A step holds some consecutive layers of one model, and the batches that have reached them."""

    runner: LayerRunner
    indices: range  # one layer, or all if the model stays loaded
    batches: list[Batch]  # each is replaced as it passes
    original: "Step | None" = None  # the same sequences in the original model
    is_budgeted: bool = False  # whether the runner may read the next layer ahead, and keep these loaded
    report: Callable[[int], object] = lambda _: None  # told how many sequences have passed one more layer
    _layers: dict[int, nn.Module] = field(default_factory=dict)

    @property
    def index(self) -> int:
        """Return the index of the step's only layer."""
        (index,) = self.indices
        return index

    @property
    def layer(self) -> nn.Module:
        """Return the step's only layer."""
        return self.layers[self.index]

    @property
    def layers(self) -> dict[int, nn.Module]:
        """Return the layers by index. They are loaded when they are first asked for."""
        if not self._layers and self.is_budgeted:
            self._layers = self.runner.layers(self.indices)
        elif not self._layers:
            self._layers = {index: self.runner.build_layer(index) for index in self.indices}
        return self._layers

    @property
    def is_last(self) -> bool:
        return self.indices.stop == self.runner.depth

    def use(self, layer: nn.Module) -> None:
        """Put a layer in the place of the checkpoint's."""
        self._layers = {self.index: layer}

    def release(self) -> None:
        """Let go of the layers, so that their room can be used."""
        self._layers = {}

    def trial(self) -> Self:
        """Return a step with the same layers, whose passes leave this one's streams as they are."""
        return replace(self, batches=list(self.batches), report=lambda _: None, _layers=self.layers)

    def advance(
        self,
        watch: Watch = nullcontext,
        keep: Keep | None = None,
        *,
        source: int | None = None,
        is_rehearsal: bool = False,
    ) -> None:
        """Take the batches that have not passed the layers through them, or only those of one source.

        While a batch runs, the next is fetched and the one before is stored. In a rehearsal the streams stay where
        they are, and only `keep` sees what they would become.
        """
        places = [
            place
            for place, batch in enumerate(self.batches)
            if batch.depth < self.indices.stop and source in (None, batch.source)
        ]
        finite = []
        for place, following in zip_longest(places, places[1:]):
            if following is not None:
                self.runner.prefetch(self.batches[following])
            passed = self.runner.in_pieces(self.layers, self.batches[place], watch, keep)
            assert passed.is_finite is not None
            finite.append(passed.is_finite)
            if not is_rehearsal:
                self.batches[place] = passed
                self.report(len(passed.ids) * len(self.indices))
            del passed
        self.runner.offload.wait()
        if finite and not all(by_layer := torch.stack(finite).all(0).tolist()):
            raise WinnowError(
                f"Layer {self.indices[by_layer.index(False)]} of {self.runner.weights.folder} gives NaN or infinity in "
                f"{self.runner.compute.dtype_name}. Try dtype=float32; if that fails too, the weights are damaged."
            )


def sweep(
    runner: LayerRunner,
    sources: Sequence[Tokens],
    budget: Callable[..., Budget],
    description: str | None,
    saves: Saves | None = None,
    *,
    original: LayerRunner | None = None,
    totals: Totals | None = None,
    unwritten: int | None = None,
) -> Iterator[Step]:
    """Yield each step since the last save. The streams that the caller has not advanced are then taken through.

    A model that stays loaded gives a step for each batch, with all layers. Otherwise each layer gives a step, with
    all batches. `budget` takes the layout, the machine, `tokens` and `seq_len`.

    With an `original`, that model's streams run beside the runner's. It may be the runner itself.
    A save beyond `unwritten`, the first layer whose result the caller lacks, is not used.
    """
    count = sum(tokens.input_ids.numel() for tokens in sources)
    length = max((tokens.input_ids.shape[1] for tokens in sources), default=1)
    runner.follow(partial(budget, tokens=count, seq_len=length))
    if original:
        original.offload = runner.offload  # one budget covers both models' streams
    resumable = Resumable(runner, saves or Saves(), totals, unwritten)
    groups = [range(runner.depth)] if runner.is_resident else [range(n, n + 1) for n in range(runner.depth)]
    with progress(description, runner.depth * sum(map(len, sources))) as bar:
        for number, batches in enumerate(_batch_groups(runner, sources)):
            originals = list(batches) if original else []
            resumable.restore(number, [batches, originals])
            for group in groups:
                done = bar.n + len(group) * sum(len(batch.ids) for batch in batches)
                if (number, group.stop) > resumable.reached:
                    # Only one side reads ahead: the runner's, or the original's if they are one.
                    beside = Step(original, group, originals, is_budgeted=original is runner) if original else None
                    step = Step(runner, group, batches, beside, original is not runner, bar.update)
                    yield step
                    _finish(step)
                    resumable.offer_save(number, group.stop, [batches, originals])
                bar.update(done - bar.n)
    _log_peaks(runner)


def _batch_groups(runner: LayerRunner, sources: Sequence[Tokens]) -> Iterator[list[Batch]]:
    """Yield groups of batches, each to be taken through all layers before the next.

    A model that is not resident is read once for each group, so all its batches form one.
    """
    batches = (batch for source, tokens in enumerate(sources) for batch in runner.batches(tokens, source))
    return ([batch] for batch in batches) if runner.is_resident else filter(None, [list(batches)])


def _finish(step: Step) -> None:
    for side in filter(None, (step, step.original)):
        if not step.is_last:  # nothing reads the streams after that
            side.advance()
        side.release()


def _log_peaks(runner: LayerRunner) -> None:
    peaks, device = runner.offload.peak_bytes, runner.compute.device
    log.info(
        "Stored activations peaked at %d bytes on the device, %d in host memory and %d on disk",
        *(peaks["device"], peaks["host"], peaks["disk"]),
    )
    if device.type in ("cuda", "xpu"):
        log.info("The memory in use on %s peaked at %d bytes", device, torch.accelerator.max_memory_allocated(device))
