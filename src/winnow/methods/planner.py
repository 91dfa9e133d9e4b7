"""Apply a method to a model, one layer at a time."""

import pkgutil

import torch

from winnow.checkpoint.plan import LayerPlan
from winnow.methods.catalog import find_method
from winnow.methods.select import keep_best
from winnow.models.layout import Routing
from winnow.models.weights import ExpertWeights
from winnow.observe.statistics import Statistics


def plan_layer(method: str, statistics: Statistics, routing: Routing, kept: int) -> LayerPlan:
    scores = pkgutil.resolve_name(f"winnow.methods.{find_method(method).function}")(statistics)
    return LayerPlan(keep=keep_best(scores, kept, routing.groups), scores=scores.tolist())


def plan_unobserved_layer(weights: ExpertWeights, routing: Routing, kept: int) -> LayerPlan:
    """For multi-token prediction, which no forward pass reaches.

    Ranks by ‖gate‖ ‖up‖ ‖down‖ in Frobenius norms, which bounds the size of an expert's output.
    """
    matrices = (*weights["gate_up"].chunk(2, dim=1), weights["down"])
    norms = [torch.stack([matrix.float().norm() for matrix in experts]) for experts in matrices]
    scores = torch.stack(norms).prod(0)
    return LayerPlan(keep=keep_best(scores, kept, routing.groups), scores=scores.tolist())
