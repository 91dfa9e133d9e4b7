"""Measure what noise in each matrix costs the model's predictions, by the Fisher information.

A matrix's *sensitivity* is the KL per token that noise would cause whose variance is each row's mean squared weight.
So noise of relative squared error e costs e times that. With x a token's input and g its output's gradient, it is
½ Σ ‖x‖² Σ g² × the row's mean square, over the tokens.

Letters: T tokens, K experts per token, R rows, C columns.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from winnow.data.tokens import Tokens
from winnow.engine.backends import intercept
from winnow.engine.backward import backward_sweep, input_gradient
from winnow.engine.batch import Batch
from winnow.engine.experts import sorted_outputs, ungated
from winnow.engine.runner import LayerRunner
from winnow.errors import WinnowError
from winnow.prune.methods.calibration import Weighted, split_sequences
from winnow.quantise.allocate import EMBEDDINGS, HEAD, expert_matrix
from winnow.quantise.memory import SENSITIVITY_HEAD_TOKENS, sensitivity_budget


def drawn_starts(sources: Sequence[Weighted], length: int, tokens: int, most_positions: int, seed: int) -> Weighted:
    """Return the starts of a seeded draw of sequences: so many tokens, or fewer if their padding would be too much."""
    data = Weighted.join(split_sequences([source.starts(length) for source in sources], tokens, seed))
    data = data.starts(int(data.tokens.attention_mask.sum(1).max()))
    order = torch.randperm(len(data.tokens), generator=torch.Generator().manual_seed(seed))
    return data.take(order[: most_positions // data.weights.shape[1]].sort().values)


def measure_sensitivities(runner: LayerRunner, data: Weighted, seed: int, description: str) -> dict[str, float]:
    """Return the sensitivities of the linear modules, by path, and of the experts' matrices, head and embeddings."""
    # Padding runs as if it were text. It follows all that counts, and masked it may give NaN, which would flow back.
    tokens = Tokens(data.tokens.input_ids, torch.ones_like(data.tokens.attention_mask))
    weights = data.weights.clone()
    weights[:, 0] = 0  # the first token is an attention sink, whose huge activations would drown all others
    sums, probe = _Sums(runner), _Probe(weights, runner.weights.layout.vocabulary, seed)

    @torch.enable_grad()
    def final_gradient(batch: Batch) -> Tensor:
        gradients = []
        with runner.head.register_forward_hook(partial(sums.watch_linear, HEAD)):
            for first, hidden in _pieces(batch):
                logits = runner.logits(hidden.requires_grad_())
                gradients.append(input_gradient(hidden, logits, probe.gradient(logits.detach(), first)))
        return torch.cat(gradients).view_as(batch.hidden)

    for stream, gradient in backward_sweep(runner, tokens, sensitivity_budget, description, final_gradient, sums.watch):
        stream, gradient = (tensor.flatten(2).float().square() for tensor in (stream, gradient))
        sums.totals[EMBEDDINGS] += (stream.mean(2) * gradient.sum(2)).sum()
    found = {
        name: float(total) / (2 * float(weights.sum().clamp(min=1e-9))) for name, total in sorted(sums.totals.items())
    }
    if faulty := [name for name, value in found.items() if not math.isfinite(value)]:
        raise WinnowError(
            f"The gradient at {faulty[0]} is NaN or infinity in {runner.compute.dtype_name}. Try dtype=float32."
        )
    return found


def _pieces(batch: Batch) -> Iterator[tuple[int, Tensor]]:
    """Yield the stream in pieces whose logits fit, each after its first token's place among all sequences' tokens."""
    for number, hidden in enumerate(batch.hidden.flatten(0, 1).split(SENSITIVITY_HEAD_TOKENS)):
        yield batch.first * batch.ids.shape[1] + number * SENSITIVITY_HEAD_TOKENS, hidden.detach()


class _Probe:
    """Gives random gradients of the logits, whose covariance is the curvature of KL: diag(p) − p pᵀ.

    The usual way, the gradient of a label drawn from p, has the same mean but far more variance: a confident token
    then counts only in the rare draw that misses.
    """

    def __init__(self, weights: Tensor, vocabulary: int, seed: int) -> None:
        count, generator = weights.numel(), torch.Generator().manual_seed(seed)
        signs = torch.randint(2, (2 * count + vocabulary,), generator=generator) * 2.0 - 1
        self._factors, self._signs = signs[:count] * weights.flatten().sqrt(), signs[count:]

    def gradient(self, logits: Tensor, first: int) -> Tensor:
        """Return it for the logits of consecutive tokens. Each has its own signs, however the batches are cut."""
        count, width = logits.shape
        signs = self._signs[first : first + count + width - 1].to(logits.device).unfold(0, width, 1)
        probabilities = logits.float().softmax(1)
        noise = probabilities.sqrt().mul_(signs)
        noise -= probabilities.mul_(noise.sum(1, keepdim=True))
        return noise.mul_(self._factors[first : first + count, None].to(logits.device))


class _Sums:
    def __init__(self, runner: LayerRunner) -> None:
        self._runner, self._stack = runner, runner.weights.architecture.stack
        self.totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=runner.compute.device))

    @contextmanager
    def watch(self, index: int, layer: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, module in layer.named_modules():
                if type(module) is nn.Linear:  # a subclass may apply its weights otherwise
                    name = f"{self._stack}.{index}.{path}"
                    hooks.enter_context(module.register_forward_hook(partial(self.watch_linear, name)))
            if index in self._runner.weights.architecture.moe_layers:
                hooks.enter_context(intercept(self._runner.experts_of(layer), partial(self._run_experts, index)))
            yield

    def watch_linear(self, name: str, module: Any, arguments: tuple[Tensor, ...], outputs: Tensor) -> None:
        if outputs.requires_grad:
            self._watch({name: slice(None)}, arguments[0], outputs, _mean_squares(module.weight, 1))

    def _run_experts(self, index: int, experts: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        ids, order = chosen.flatten().sort(stable=True)

        def watch(name: str, inputs: Tensor, outputs: Tensor) -> None:
            parts = {name.removesuffix("_proj"): slice(None)}
            if name == "gate_up_proj":
                half = outputs.shape[1] // 2
                halves, interleaved = (slice(half), slice(half, None)), (slice(0, None, 2), slice(1, None, 2))
                parts = dict(zip(("gate", "up"), halves if experts.is_concatenated else interleaved, strict=True))
            squares = _mean_squares(getattr(experts, name), 1 if experts.is_transposed else 2)[ids]
            self._watch({expert_matrix(index, role): rows for role, rows in parts.items()}, inputs, outputs, squares)

        inputs = hidden.index_select(0, order // chosen.shape[1])
        outputs = ungated(experts, partial(sorted_outputs, experts, ids, watch=watch), inputs, gates.flatten()[order])
        outputs = outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return (outputs * gates[..., None]).sum(1).to(hidden.dtype)

    def _watch(self, parts: dict[str, slice], inputs: Tensor, outputs: Tensor, mean_squares: Tensor) -> None:
        """Add to the totals of some of a matrix's rows, when its outputs [..., R] get their gradient."""
        sizes = inputs.detach().float().square().sum(-1, keepdim=True)

        def add(gradient: Tensor) -> None:
            by_row = gradient.float().square().mul_(sizes).mul_(mean_squares).flatten(0, -2).sum(0)
            for name, rows in parts.items():
                self.totals[name] += by_row[rows].sum()

        outputs.register_hook(add)


def _mean_squares(weights: Tensor, axis: int) -> Tensor:
    return torch.linalg.vector_norm(weights, dim=axis).float().square() / weights.shape[axis]
