"""Decide how much each calibration token counts in `reconstruct` and in a refit, and which sequences a refit reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from winnow.data.kinds import Kind
from winnow.data.sampling.labels import Labels
from winnow.data.tokens import Tokens
from winnow.prune.memory import CHECKING_SHARE
from winnow.prune.observe.probe import probe_weights

# The model never has to predict a prompt, but its answer attends to one.
PROMPT_WEIGHT = 0.25
_REPEAT_TOKENS = 8  # a prompt token is a repeat if this many, ending with it, also stand elsewhere


# Of the frequency, in layer 0. Choosing experts gains from a stronger discount than fitting them.
PLAN_EXPONENT, REFIT_EXPONENT = 1.0, 0.5
_RARE_ONCE_IN = 8192  # tokens; so a larger calibration set discounts no more than a small one


class Weighted(NamedTuple):
    """Holds sequences, and how many times each of their tokens counts."""

    tokens: Tokens
    weights: Tensor  # [sequences, length], 0 for padding

    @classmethod
    def evenly(cls, tokens: Tokens, weight: float = 1.0) -> "Weighted":
        return cls(tokens, weight * tokens.attention_mask.float())

    @classmethod
    def join(cls, parts: Sequence["Weighted"]) -> "Weighted":
        return cls(Tokens.join([part.tokens for part in parts]), torch.cat([part.weights for part in parts]))

    def take(self, sequences: Tensor, factor: float = 1.0) -> "Weighted":
        return Weighted(self.tokens[sequences], factor * self.weights[sequences])

    def starts(self, length: int) -> "Weighted":
        """Return the first tokens of each sequence."""
        ids, mask = self.tokens.input_ids, self.tokens.attention_mask
        return Weighted(Tokens(ids[:, :length], mask[:, :length]), self.weights[:, :length])

    def trimmed(self) -> "Weighted":
        """Return it without the padding that all its sequences have."""
        return self.starts(int(self.tokens.attention_mask.sum(1).max()))


class ProbeWeights(NamedTuple):
    """Holds what decides how much each of a probe's tokens counts in `reconstruct`."""

    weights: Tensor  # [T]
    frequencies: Tensor  # [T]

    def in_layer(self, layer: int) -> Tensor:
        return discounted(self.weights, self.frequencies, layer, PLAN_EXPONENT)


def load_weighted(token_files: Mapping[Path, float]) -> list[Weighted]:
    """Read the token files, weight their answers, and balance them. Each comes with its `source_weights` factor."""
    files = token_files.items()
    return balanced([(answer_weighted(Tokens.load(path), Labels.load(path).kinds), factor) for path, factor in files])


def weights_in_probe(sources: Sequence[Weighted], probe_tokens: int, seed: int) -> ProbeWeights:
    """Return how much each token counts in the sources' joined probes, which were drawn with that size and seed."""
    weights, frequencies = [], []
    for source, frequency in zip(sources, token_frequencies([source.tokens for source in sources]), strict=True):
        stands_for = probe_weights(source.tokens.attention_mask, probe_tokens, seed)
        weights.append((stands_for * source.weights)[stands_for > 0])
        frequencies.append(frequency[stands_for > 0])
    return ProbeWeights(torch.cat(weights), torch.cat(frequencies))


def answer_weighted(tokens: Tokens, kinds: np.ndarray) -> Weighted:
    """Weight by `kinds`, the labels of a token file: 1 where the model would generate the next token, else less.

    All copies of a repeated piece of prompt, such as a system prompt or tool definitions, together count once.
    """
    real, is_prompt = tokens.attention_mask.bool(), torch.from_numpy(kinds == Kind.PROMPT)
    endings = pad(tokens.input_ids, (_REPEAT_TOKENS - 1, 0), value=-1).int().unfold(1, _REPEAT_TOKENS, 1)
    prompts = real.masked_scatter(real, is_prompt)
    rows = endings[prompts].numpy().view(f"V{4 * _REPEAT_TOKENS}").ravel()  # as single values, which sort faster
    _, places, copies = np.unique(rows, return_inverse=True, return_counts=True)
    weights = real.float()
    weights[prompts] = torch.from_numpy(PROMPT_WEIGHT / copies[places]).float()
    weights[:, 0] = 1  # every later token attends to the first
    return Weighted(tokens, weights)


def balanced(sources: Sequence[tuple[Weighted, float]]) -> list[Weighted]:
    """Rescale the sources, so that each counts as the square root of its tokens, times the factor given with it.

    So a source with a hundredth of the tokens gets a tenth of the weight, however much of either is prompt.
    """
    most = max((source.tokens.count for source, _ in sources), default=0)
    totals = (factor * (source.tokens.count * most) ** 0.5 for source, factor in sources)
    return [
        Weighted(tokens, weights * (total / weights.sum()))
        for ((tokens, weights), _), total in zip(sources, totals, strict=True)
    ]


def split_sequences(sources: Sequence[Weighted], most_tokens: int, seed: int) -> tuple[Weighted, Weighted]:
    """Return a seeded draw of sequences within the budget: those to fit on, and those to check the fit on.

    Sources share the budget by their weights, and keep their shares of the weight in both parts.
    """
    draws = zip(sources, _draw(sources, most_tokens, seed), strict=True)
    drawn = [(source, rows) for source, rows in draws if len(rows)]
    checked = [max(1, int(len(rows) * CHECKING_SHARE)) if len(rows) > 1 else 0 for _, rows in drawn]
    if drawn and not any(checked):
        checked[-1] = 1
    fitting, checking = ([sources[0].take(torch.arange(0))] for _ in range(2))
    for (source, rows), count in zip(drawn, checked, strict=True):
        for part, taken in zip((checking, fitting), rows.tensor_split([count]), strict=True):
            if len(taken):
                part.append(source.take(taken, float(source.weights.sum() / source.weights[taken].sum())))
    return _with_mean_of_one(Weighted.join(fitting)), _with_mean_of_one(Weighted.join(checking))


def _with_mean_of_one(part: Weighted) -> Weighted:
    """Rescale a part's weights, so that GPTQ, which reads both parts, favours neither."""
    return Weighted(part.tokens, part.weights * (part.tokens.count / part.weights.sum()))


def _draw(sources: Sequence[Weighted], most_tokens: int, seed: int) -> list[Tensor]:
    """Return each source's sequences within the budget. Every source gets one before any gets a second."""
    orders = [torch.from_numpy(np.random.RandomState(seed).permutation(len(source.tokens))) for source in sources]
    lengths = [source.tokens.attention_mask.sum(1)[order] for source, order in zip(sources, orders, strict=True)]
    turns = [(sizes.cumsum(0) - sizes) / source.weights.sum() for source, sizes in zip(sources, lengths, strict=True)]
    in_turn = torch.cat(turns).argsort(stable=True)
    fits = (torch.cat(lengths)[in_turn].cumsum(0) <= most_tokens)[in_turn.argsort()]
    return [order[kept] for order, kept in zip(orders, fits.split(list(map(len, orders))), strict=True)]


def token_frequencies(parts: Sequence[Tokens]) -> list[Tensor]:
    """Return how often each position's token occurs in all parts: [sequences, length] each, and 1 where it is rare."""
    ids = torch.cat([part.input_ids[part.attention_mask.bool()] for part in parts])
    counts = ids.bincount(minlength=1) * min(1.0, _RARE_ONCE_IN / max(1, len(ids)))
    frequencies = [counts[part.input_ids * part.attention_mask].clamp(min=1) for part in parts]
    for part in frequencies:
        part[:, 0] = 1  # every later token attends to the first
    return frequencies


def discounted(weights: Tensor, frequencies: Tensor, layer: int, first_exponent: float) -> Tensor:
    """Divide the weights by a power of the frequencies, which is `first_exponent` in layer 0 and then falls.

    In the first layers a token's identity decides its experts. A refit learns to make up for a removed expert on the
    tokens that it sees often, and can't on the others. Rare tokens also carry more of a text's meaning. Deeper layers
    work on context, so the discount fades with depth.
    """
    return weights / frequencies ** (first_exponent / (1 + first_exponent * layer / 2))
