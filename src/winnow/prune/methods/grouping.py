"""Put N experts into exactly `count` groups.

Each function takes their distances [N, N] and importance [N], and returns a label per expert.
"""

import numpy as np
import torch
from sklearn.cluster import AgglomerativeClustering, KMeans
from torch import Tensor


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
