"""Define the merging methods, which say which experts become one, and with what weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from sklearn.cluster import AgglomerativeClustering, KMeans
from torch import Tensor

from winnow.model.architecture.routing import route
from winnow.prune.methods.evidence import Evidence, ProbedLayer
from winnow.prune.methods.scores import frequency, reap

_REAM_GROUP_SIZE = 16


@dataclass(frozen=True)
class Merge:
    distance: Tensor  # [E, E]
    importance: Tensor  # [E]: weighs the mean, and the most important member is its group's anchor
    # Puts N experts into exactly `count` groups: (distances [N, N], importance [N], count) -> a label per expert
    group: Callable[[Tensor, Tensor, int], list[int]]
    aligns: bool


def hc_smoe(evidence: Evidence) -> Merge:
    """Cluster the mean outputs over all tokens by average linkage, and weight by use (HC-SMoE)."""
    layer = evidence.probed
    means = layer.summed_outputs(layer.share[:, None].expand_as(layer.logits))
    distance = torch.cdist(means.double(), means.double())
    return Merge(distance, frequency(evidence), average_linkage, aligns=False)


def m_smoe(evidence: Evidence) -> Merge:
    """Join each expert to the much-used one whose router logits are most like its, and align it (M-SMoE)."""
    return Merge(_logit_distance(evidence.probed), frequency(evidence), nearest_anchor, aligns=True)


def submoe(evidence: Evidence) -> Merge:
    """Run k-means on the mean cosine distance between outputs, token by token, and weight by use (Sub-MoE).

    Its joint SVD, at full rank, is exactly that weighted mean.
    """
    layer = evidence.probed
    distance = torch.einsum("t,tij->ij", layer.share, _cosine_distance(layer.gram))
    return Merge(distance, frequency(evidence), partial(k_means, seed=evidence.seed), aligns=False)


def ream(evidence: Evidence) -> Merge:
    """Let the experts with the best REAP scores take their nearest others, aligned and weighted by that score.

    The distance is the mean of two cosine distances: between router logits, and between mean gated outputs.
    REAM, arXiv 2604.04356.
    """
    layer = evidence.probed
    # Every expert's gate, as if the router chose them all.
    dense = evidence.routing.model_copy(update={"top_k": layer.logits.shape[1], "groups": 1, "top_groups": 1})
    index, gates = route(dense, layer.logits, None, torch.ones_like(layer.logits, dtype=torch.bool))
    means = layer.summed_outputs(torch.zeros_like(gates).scatter(1, index, gates) * layer.share[:, None])
    distance = (_logit_distance(layer) + _cosine_distance(means @ means.T)) / 2
    return Merge(distance, reap(evidence), partial(anchors_choose, size=_REAM_GROUP_SIZE), aligns=True)


def _logit_distance(layer: ProbedLayer) -> Tensor:
    return _cosine_distance(layer.logits.T @ (layer.logits * layer.share[:, None]))


def _cosine_distance(gram: Tensor) -> Tensor:
    norms = gram.diagonal(dim1=-2, dim2=-1).sqrt()
    return 1 - gram / (norms[..., :, None] * norms[..., None, :]).clamp(min=1e-30)


def average_linkage(distance: Tensor, importance: Tensor, count: int) -> list[int]:
    return AgglomerativeClustering(count, metric="precomputed", linkage="average").fit_predict(distance).tolist()


def k_means(distance: Tensor, importance: Tensor, count: int, seed: tuple[int, int]) -> list[int]:
    """Cluster by k-means. The distances are cosine ones, so 1 − distance is the Gram matrix of the points."""
    values, vectors = torch.linalg.eigh(1 - distance.double())
    points = vectors * values.clamp(min=1e-6).sqrt()  # the floor keeps equal experts apart, so no group is empty
    return KMeans(count, n_init=10, random_state=np.random.RandomState(seed)).fit_predict(points).tolist()


def nearest_anchor(distance: Tensor, importance: Tensor, count: int) -> list[int]:
    """Make the most important experts anchors, and join each other expert to the nearest."""
    anchors = _anchors(importance, count)
    labels = anchors[distance[:, anchors].argmin(1)]
    labels[anchors] = anchors
    return labels.tolist()


def anchors_choose(distance: Tensor, importance: Tensor, count: int, size: int) -> list[int]:
    """Make the most important experts anchors, and let each in that order take its nearest free experts.

    A group holds up to `size`, or more if the groups could not hold everyone otherwise.
    """
    anchors = _anchors(importance, count).tolist()
    room = max(size, -(-len(distance) // count)) - 1
    labels = {anchor: anchor for anchor in anchors}
    for anchor in anchors:
        free = [expert for expert in distance[anchor].argsort(stable=True).tolist() if expert not in labels]
        labels |= dict.fromkeys(free[:room], anchor)
    return [labels[expert] for expert in range(len(distance))]


def _anchors(importance: Tensor, count: int) -> Tensor:
    return importance.argsort(descending=True, stable=True)[:count]
