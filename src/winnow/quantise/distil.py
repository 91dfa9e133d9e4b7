"""Tune a factor for each row of a rounded model's matrices, so that its predictions come closer to the original's.

Rounding sees one layer at a time. This takes a few steps of Adam on the whole model's KL, each of them a sweep forwards
and backwards. A factor's gradient is that of its row's outputs times those outputs, so no weight needs one.

Letters: T tokens, R rows.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from winnow.engine.backward import backward_sweep, input_gradient
from winnow.engine.batch import Batch
from winnow.engine.runner import LayerRunner
from winnow.engine.sweep import sweep
from winnow.errors import WinnowError
from winnow.model.tensors.files import Pending
from winnow.model.tensors.snapshot import snapshot_record, snapshot_tensors, write_snapshot
from winnow.progress import progress
from winnow.prune.memory import CHECKING_SHARE
from winnow.prune.methods.calibration import Weighted
from winnow.quantise.memory import DISTIL_STEPS, distil_budget
from winnow.quantise.products import Product, watching_products
from winnow.quantise.sensitivity import head_pieces, unmasked
from winnow.store.saves import Saves, log_unusable

log = logging.getLogger(__name__)

Factors = Mapping[str, Tensor]  # of one layer's rows, [R] or [experts, R], by the matrix's path

_RATE = 0.0125  # Adam's first step, as a share of the rounding's relative error
_DECAY = 0.8  # of that, by the end
_BETAS = 0.8, 0.95  # short, since there are few steps


class Student(Protocol):
    """A student is a rounded model whose rows can be rescaled."""

    @property
    def runner(self) -> LayerRunner:
        """That of the model before it was rounded, which gives the embeddings and the head."""

    @property
    def rows(self) -> Sequence[Mapping[str, torch.Size]]:
        """The shapes of each layer's factors."""

    @property
    def error(self) -> float:
        """The mean squared error of its weights, as a share of their variance."""

    def layer(self, index: int, factors: Factors) -> nn.Module:
        """Return a new layer with the rounded weights, times those factors."""


class Distilled(NamedTuple):
    factors: list[Factors] | None  # None if they did not help
    kl_before: float  # on the sequences that were held back
    kl_after: float


class _Lesson(NamedTuple):
    data: Weighted
    states: Tensor  # the original's after its last layer, at every position: [T, ...]


def distil(student: Student, original: LayerRunner, data: Weighted, saves: Saves, description: str) -> Distilled:
    """Tune the factors on most of the sequences, of which there must be two, and check them on the rest."""
    checking, *lessons = _lessons(original, data, f"{description}, the original")
    tuning = _Tuning(student, saves)
    with progress(description, len(lessons)) as bar:
        bar.update(tuning.steps)
        for lesson in lessons[tuning.steps :]:
            if not tuning.step(lesson, 1 - _DECAY * tuning.steps / len(lessons)):
                log.warning("Distillation ends after %d steps, since a gradient is NaN or infinity", tuning.steps)
                break
            bar.update()
    factors = tuning.factors(tuning.logs)
    before, after = (_kl(student, tried, checking) for tried in (tuning.factors(0 * tuning.logs), factors))
    log.info("Distilled scales take the KL on held-back sequences from %.4g to %.4g", before, after)
    return Distilled(factors if after < before else None, before, after)


def _lessons(original: LayerRunner, data: Weighted, description: str) -> Iterator[_Lesson]:
    """Yield the sequences that are held back, and then each step's. Every one of them mixes the sources."""
    order = torch.randperm(len(data.tokens), generator=torch.Generator().manual_seed(0))
    checking, fitting = order.tensor_split([max(1, int(CHECKING_SHARE * len(order)))])
    parts = [data.take(rows).trimmed() for rows in (checking, *fitting.tensor_split(min(DISTIL_STEPS, len(fitting))))]
    for step in sweep(original, [unmasked(part.tokens) for part in parts], distil_budget, description):
        step.advance()
    for source, part in enumerate(parts):
        yield _Lesson(part, torch.cat([b.hidden.flatten(0, 1).cpu() for b in step.batches if b.source == source]))


class _Tuning:
    """Holds the logs of all factors in one vector on the host, with Adam's state. It begins at the last save."""

    def __init__(self, student: Student, saves: Saves) -> None:
        self._student, self._saves = student, saves
        self.logs = torch.zeros(sum(shape.numel() for layer in student.rows for shape in layer.values()))
        self._adam = torch.optim.Adam([self.logs], betas=_BETAS, eps=1e-10)
        try:
            if saves.folder and snapshot_record(saves.folder):
                saved = dict(snapshot_tensors(saves.folder))
                self.logs.copy_(saved.pop("logs"))
                self._adam.state[self.logs] = saved
        except (OSError, WinnowError) as error:
            log_unusable(error)

    @property
    def steps(self) -> int:
        return int(self._adam.state[self.logs].get("step", 0))

    def factors(self, logs: Tensor) -> list[Factors]:
        return self._by_layer(logs.exp())

    def step(self, lesson: _Lesson, share_of_rate: float) -> bool:
        """Take a step, unless the gradient is not finite. Return whether it was taken."""
        self.logs.grad = torch.zeros_like(self.logs)
        _add_gradients(self._student, self.factors(self.logs), lesson, self._by_layer(self.logs.grad))
        if not self.logs.grad.isfinite().all():
            return False
        self._adam.param_groups[0]["lr"] = share_of_rate * _RATE * math.sqrt(self._student.error)
        self._adam.step()
        state = {"logs": self.logs} | self._adam.state[self.logs]
        tensors = {name: Pending.of(tensor) for name, tensor in state.items()}
        self._saves.offer(lambda folder: write_snapshot(folder, tensors, {"steps": self.steps}), 3 * self.logs.nbytes)
        return True

    def _by_layer(self, vector: Tensor) -> list[Factors]:
        layers = self._student.rows
        views = iter(vector.split([shape.numel() for layer in layers for shape in layer.values()]))
        return [{path: next(views).view(shape) for path, shape in layer.items()} for layer in layers]


def _add_gradients(student: Student, factors: list[Factors], lesson: _Lesson, totals: Sequence[Factors]) -> None:
    """Add the gradient of the lesson's summed KL, with respect to the factors' logs, to the totals."""
    runner = student.runner

    @torch.enable_grad()
    def final_gradient(batch: Batch) -> Tensor:
        gradients = []
        for hidden, original, weights in _targets(runner, batch, lesson):
            logits = runner.logits(hidden.requires_grad_())
            gradients.append(input_gradient(hidden, logits, (logits.detach().float().softmax(1) - original) * weights))
        return torch.cat(gradients).view_as(batch.hidden)

    @contextmanager
    def watch(index: int, layer: nn.Module) -> Iterator[None]:
        sums = {path: torch.zeros_like(total, device=runner.compute.device) for path, total in totals[index].items()}
        with watching_products(runner, index, layer, partial(_hook_rows, sums)):
            yield
        for path, total in totals[index].items():
            total += sums[path].cpu()

    tokens, build = unmasked(lesson.data.tokens), lambda index: student.layer(index, factors[index])
    for _ in backward_sweep(runner, tokens, distil_budget, None, final_gradient, watch, build):
        pass  # the embeddings are not tuned


def _hook_rows(sums: Mapping[str, Tensor], product: Product) -> None:
    if (total := sums.get(product.path)) is None:
        return
    outputs, bias, experts = product.outputs.detach().flatten(0, -2), product.bias, product.experts
    # A copy, since the layer may write to its outputs.
    outputs = outputs.clone() if bias is None else outputs - (bias if experts is None else bias[experts])

    def add(gradient: Tensor) -> None:
        by_token = gradient.flatten(0, -2).float() * outputs
        if experts is None:
            total.add_(by_token.sum(0))
        else:
            total.index_add_(0, experts, by_token)

    product.outputs.register_hook(add)


def _kl(student: Student, factors: list[Factors], lesson: _Lesson) -> float:
    """Return the weighted mean of the KL from the original."""
    runner, total = student.runner, 0.0
    for step in sweep(runner, [unmasked(lesson.data.tokens)], distil_budget, None):
        step.use(student.layer(step.index, factors[step.index]))
        step.advance()
    for hidden, original, weights in (piece for batch in step.batches for piece in _targets(runner, batch, lesson)):
        logs = runner.logits(hidden).float().log_softmax(1)
        total += float(((original.xlogy(original) - original * logs) * weights).sum())
    return total / float(lesson.data.weights.sum())


def _targets(runner: LayerRunner, batch: Batch, lesson: _Lesson) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield pieces of a batch's last stream, with the original's probabilities and the tokens' weights [T, 1]."""
    for first, hidden in head_pieces(batch):
        places = slice(first, first + len(hidden))
        original = runner.logits(lesson.states[places].to(hidden)).float().softmax(1)
        yield hidden, original, lesson.data.weights.flatten()[places, None].to(hidden.device)
