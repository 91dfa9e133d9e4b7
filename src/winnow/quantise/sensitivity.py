"""Measure what noise in each matrix costs the model's predictions, by the Fisher information.

A matrix's *sensitivity* is the KL per token that noise would cause whose variance is each row's mean squared weight.
So noise of relative squared error e costs e times that. With x a token's input and g its output's gradient, it is
½ Σ ‖x‖² Σ g² × the row's mean square, over the tokens.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from winnow.data.tokens import Tokens
from winnow.engine.backward import backward_sweep, input_gradient
from winnow.engine.batch import Batch
from winnow.engine.runner import LayerRunner
from winnow.errors import WinnowError
from winnow.prune.methods.calibration import Weighted, split_sequences
from winnow.quantise.allocate import EMBEDDINGS, HEAD, expert_matrix
from winnow.quantise.memory import SENSITIVITY_HEAD_TOKENS, sensitivity_budget
from winnow.quantise.products import Product, watching_products


def drawn_starts(sources: Sequence[Weighted], length: int, tokens: int, most_positions: int, seed: int) -> Weighted:
    """Return the starts of a seeded draw of sequences: so many tokens, or fewer if their padding would be too much."""
    data = Weighted.join(split_sequences([source.starts(length) for source in sources], tokens, seed)).trimmed()
    order = torch.randperm(len(data.tokens), generator=torch.Generator().manual_seed(seed))
    return data.take(order[: most_positions // data.weights.shape[1]].sort().values)


def unmasked(tokens: Tokens) -> Tokens:
    """Return the padding as text. It follows all that counts, and masked it may give NaN, which would flow back."""
    return Tokens(tokens.input_ids, torch.ones_like(tokens.attention_mask))


def measure_sensitivities(runner: LayerRunner, data: Weighted, seed: int, description: str) -> dict[str, float]:
    """Return the sensitivities of the linear modules, by path, and of the experts' matrices, head and embeddings."""
    tokens, weights = unmasked(data.tokens), data.weights.clone()
    weights[:, 0] = 0  # the first token is an attention sink, whose huge activations would drown all others
    sums, probe = _Sums(runner), _Probe(weights, runner.weights.layout.vocabulary, seed)

    @torch.enable_grad()
    def final_gradient(batch: Batch) -> Tensor:
        gradients = []
        with runner.head.register_forward_hook(sums.watch_head):
            for first, hidden in head_pieces(batch):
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


def head_pieces(batch: Batch) -> Iterator[tuple[int, Tensor]]:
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
        self._runner, self._architecture = runner, runner.weights.architecture
        self.totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=runner.compute.device))

    def watch(self, index: int, layer: nn.Module) -> AbstractContextManager[None]:
        return watching_products(self._runner, index, layer, lambda product: self._hook(product, index))

    def watch_head(self, module: nn.Module, arguments: tuple[Tensor, ...], outputs: Tensor) -> None:
        self._hook(Product.of_linear(HEAD, module, arguments, outputs))

    def _hook(self, product: Product, index: int | None = None) -> None:
        """Add to the totals of a matrix, when its outputs get their gradient."""
        sizes, weights = product.inputs.detach().float().square().sum(-1, keepdim=True), product.weights
        squares = torch.linalg.vector_norm(weights, dim=-1).float().square() / weights.shape[-1]
        squares = squares if product.experts is None else squares[product.experts]
        parts = {HEAD: slice(None)} if index is None else self._parts(product, index)

        def add(gradient: Tensor) -> None:
            by_row = gradient.flatten(0, -2).float().square().mul_(sizes).mul_(squares).sum(0)
            for name, rows in parts.items():
                self.totals[name] += by_row[rows].sum()

        product.outputs.register_hook(add)

    def _parts(self, product: Product, index: int) -> dict[str, slice]:
        """Return the rows of each matrix in a product, by the name of its sensitivity."""
        if product.experts is None:
            return {f"{self._architecture.stack}.{index}.{product.path.removesuffix('.weight')}": slice(None)}
        role, half = product.path.rpartition(".")[2].removesuffix("_proj"), product.weights.shape[1] // 2
        if role != "gate_up":
            return {expert_matrix(index, role): slice(None)}
        halves, interleaved = (slice(half), slice(half, None)), (slice(0, None, 2), slice(1, None, 2))
        gate, up = halves if self._architecture.experts_module.is_concatenated else interleaved
        return {expert_matrix(index, "gate"): gate, expert_matrix(index, "up"): up}
