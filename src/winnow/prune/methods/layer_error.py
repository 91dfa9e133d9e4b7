"""Compute the exact error in a layer's output when experts are removed and the router chooses again.

With G the Gram matrix of a token's expert outputs, g its gates after a removal and g₀ before, the squared error is
gᵀGg − 2 gᵀGg₀ + g₀ᵀGg₀. Only K gates are not zero, so each term needs a K × K corner of G.
"""

import torch
from torch import Tensor

from winnow.model.architecture.layout import Routing
from winnow.model.architecture.routing import open_groups, preferences, route
from winnow.prune.methods.evidence import ProbedLayer


class LayerError:
    def __init__(self, layer: ProbedLayer, routing: Routing) -> None:
        self._routing, self._logits, self._gram = routing, layer.logits, layer.gram
        self._bias = layer.weights.get("selection_bias")
        self.everyone = torch.ones_like(layer.logits[0], dtype=torch.bool)
        self.original_index, gates = route(routing, self._logits, self._bias, self.everyone)
        rows = self._gram.take_along_dim(self.original_index[..., None], dim=1)
        # In float64, since the terms nearly cancel.
        self._towards = (rows.double() * gates[..., None]).sum(1)  # Gg₀, [T, E]
        self._original = (self._towards.gather(1, self.original_index) * gates).sum(1, keepdim=True)

    def without_each(self, alive: Tensor) -> Tensor:
        """Return each token's squared error if, of the experts in `alive`, one more were removed: [T, E]."""
        routing = self._routing
        index, gates = route(routing, self._logits, self._bias, alive)

        # Removing an expert that a token passed over leaves its choice alone, but frees probability for the rest.
        growth = torch.ones_like(self._logits, dtype=torch.float64)
        if routing.scoring == "softmax" and not routing.normalise:
            growth = 1 / (1 - self._logits.double().masked_fill(~alive, -torch.inf).softmax(-1))
        square, cross = self._terms(index[:, None], gates[:, None])
        errors = growth**2 * square - 2 * growth * cross + self._original

        deciders = self._deciders(index, alive)
        others = alive & (torch.arange(len(alive), device=alive.device) != deciders[..., None])
        square, cross = self._terms(*route(routing, self._logits[:, None], self._bias, others))
        return errors.scatter(1, deciders, square - 2 * cross + self._original).clamp(min=0)

    def _deciders(self, index: Tensor, alive: Tensor) -> Tensor:
        """Return the experts whose removal can change a token's choice: those chosen, and its open groups' best."""
        routing = self._routing
        if routing.scoring == "softmax" and routing.bias_on == "scores" and self._bias is not None:
            # Any removal raises the others' probabilities against their biases.
            return torch.arange(len(alive), device=alive.device).expand(len(index), -1)
        if routing.top_groups == routing.groups:
            return index
        by_group = preferences(routing, self._logits, self._bias, alive).unflatten(1, (routing.groups, -1))
        chosen = open_groups(routing, by_group)[..., None]
        winners = by_group.topk(routing.group_best).indices.take_along_dim(chosen, dim=1) + chosen * by_group.shape[2]
        return torch.cat([index, winners.flatten(1)], dim=1)

    def _terms(self, index: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """Return gᵀGg and gᵀGg₀, [T, N], for N routings of each token, [T, N, K]."""
        gates = gates.double()
        pairs = index[..., :, None] * self._gram.shape[1] + index[..., None, :]
        corner = self._gram.flatten(1).gather(1, pairs.flatten(1)).view(pairs.shape)
        square = ((corner * gates[..., None, :]).sum(-1) * gates).sum(-1)
        return square, (self._towards.gather(1, index.flatten(1)).view(index.shape) * gates).sum(-1)
