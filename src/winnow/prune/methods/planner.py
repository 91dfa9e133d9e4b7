"""Make a plan: apply a method to each layer, and choose the experts that stay."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from winnow.errors import WinnowError
from winnow.model.architecture.layout import Layout
from winnow.progress import progress
from winnow.prune.checkpoint.plan import LayerPlan, Plan
from winnow.prune.methods.align import align_groups
from winnow.prune.methods.catalog import find_method
from winnow.prune.methods.evidence import Evidence, ProbedLayer
from winnow.prune.observe.statistics import Statistics

if TYPE_CHECKING:  # scikit-learn and transformers are slow to import, and the scores need neither
    from winnow.model.checkpoint.weights import Weights
    from winnow.prune.methods.merges import Merge


@dataclass(frozen=True)
class PlanOptions:
    """PlanOptions holds the config keys of the same names."""

    protect: Literal["none", "super", "outliers"]
    merge_keep_router: bool
    mtp: Literal["prune", "drop"]
    seed: int


def plan_model(
    name: str,
    kept: int,
    layout: Layout,
    options: PlanOptions,
    *,
    statistics: Callable[[int], Statistics],
    routed: Callable[[int], list[int]],
    probed: Callable[[int], ProbedLayer],
    source: Callable[[], "Weights"],
) -> tuple[Plan, dict[int, Tensor]]:
    """Return the plan and, by layer, the orders of `plan_layer`.

    The functions take a layer's index, and are called only when the method needs them.
    """
    largest = {index: statistics(index).max_activation for index in layout.moe_layers}
    protected = protected_experts(largest, layout.depth, options.protect)
    keep_router = options.merge_keep_router and find_method(name).kind == "merge"
    layers, alignments = {}, {}
    with progress(f"plan {name}, keeping {kept}", len(layout.moe_layers)) as bar:
        for index in layout.moe_layers:
            seed = (options.seed, index)
            evidence = Evidence(statistics(index), layout.routing, protected[index], seed, partial(probed, index))
            layer_plan, orders = plan_layer(name, evidence, kept, keep_router)
            layers[index] = layer_plan.model_copy(update={"routed": routed(index)})
            if orders is not None:
                alignments[index] = orders
            bar.update()
    experts, mtp = layout.experts if keep_router else kept, options.mtp if layout.has_mtp else "prune"
    unobserved = layout.mtp_layers if mtp == "prune" else []
    mtp_layers = {index: plan_unobserved_layer(source(), index, experts) for index in unobserved}
    return Plan(experts=experts, layers=layers, aligned=bool(alignments), mtp=mtp, mtp_layers=mtp_layers), alignments


def plan_layer(name: str, evidence: Evidence, kept: int, keep_router: bool = False) -> tuple[LayerPlan, Tensor | None]:
    """Return the plan and, for a merge that aligns, each expert's order of neurons: [E, I]."""
    method, groups = find_method(name), evidence.routing.groups
    function = pkgutil.resolve_name(f"winnow.prune.methods.{method.function}")
    # A merge needs one place more, for everyone else to merge into.
    if evidence.protected.view(groups, -1).sum(1).max() + (method.kind == "merge") > kept // groups:
        raise WinnowError(
            f"protect: layer {evidence.seed[1]} has {int(evidence.protected.sum())} protected experts, too many for "
            f"the {kept} that the ratio leaves. Lower the ratio, or set protect=none."
        )
    orders = None
    if method.kind == "score":
        scores = function(evidence).cpu()
        keep = keep_best(scores.masked_fill(evidence.protected, torch.inf), kept, groups)
        plan = LayerPlan(keep=keep, scores=scores.tolist())
    elif method.kind == "search":
        plan = function(evidence, kept)
    else:
        plan, orders = _plan_merge(function(evidence), evidence, kept, keep_router)
    if evidence.seed[1] in evidence.routing.hash_layers:
        substitutes = nearest_survivors(plan, evidence.statistics, evidence.routing.top_k)
        plan = plan.model_copy(update={"substitutes": substitutes})
    protected = evidence.protected.nonzero()[:, 0].tolist()
    return plan.model_copy(update={"protected": protected or None}), orders


def _plan_merge(merge: "Merge", evidence: Evidence, kept: int, keep_router: bool) -> tuple[LayerPlan, Tensor | None]:
    distance, importance, experts = merge.distance.cpu(), merge.importance, len(merge.importance)
    groups = [[expert] for expert in evidence.protected.nonzero()[:, 0].tolist()]
    # A grouped router needs the same number in each of its groups, so none is merged with another's.
    for ids in torch.arange(experts).view(evidence.routing.groups, -1):
        free = ids[~evidence.protected[ids]]
        places = kept // evidence.routing.groups - (len(ids) - len(free))
        labels = torch.tensor(merge.group(distance[free][:, free], importance[free], places))
        groups += [free[labels == label].tolist() for label in labels.unique()]

    # The mean is most like its heaviest member, so it must get that member's tokens.
    by_anchor = {max(group, key=importance.__getitem__): group for group in groups}
    keep = sorted(by_anchor)
    groups = [by_anchor[expert] for expert in keep]
    shares = [importance[group] if importance[group].any() else torch.ones(len(group)) for group in groups]
    plan = LayerPlan(
        keep=list(range(experts)) if keep_router else keep,
        groups=groups,
        weights=[(share / share.sum()).tolist() for share in shares],
        scores=importance.tolist(),
    )
    return plan, align_groups(evidence.probed.weights, by_anchor) if merge.aligns else None


def plan_unobserved_layer(source: "Weights", layer: int, kept: int) -> LayerPlan:
    """Return the plan of a multi-token prediction layer, which no forward pass reaches.

    It ranks by ‖gate‖ ‖up‖ ‖down‖ in Frobenius norms, which bounds the size of an expert's output.
    """

    def score(expert: int) -> Tensor:
        weights = source.experts(layer, [expert])
        matrices = (*weights["gate_up"].split(weights["down"].shape[2], dim=1), weights["down"])
        return torch.stack([matrix.float().norm() for matrix in matrices]).prod()

    scores = torch.stack([score(expert) for expert in range(source.layout.experts)])
    return LayerPlan(keep=keep_best(scores, kept, source.layout.routing.groups), scores=scores.tolist())


def keep_best(scores: Tensor, kept: int, groups: int = 1) -> list[int]:
    """Return the ids of the `kept` best experts, ascending, as many from each router group. Ties keep the lower id."""
    by_group = scores.cpu().view(groups, -1)
    best = by_group.argsort(dim=1, descending=True, stable=True)[:, : kept // groups]
    first_ids = torch.arange(groups)[:, None] * by_group.shape[1]
    return sorted((best + first_ids).flatten().tolist())


def protected_experts(
    max_activations: Mapping[int, Tensor], depth: int, protect: Literal["none", "super", "outliers"]
) -> dict[int, Tensor]:
    """Return, by decoder layer index, a mask of the experts that must stay.

    An outlier exceeds both the 99.5th percentile and a tenth of the maximum of all layers' experts. A super expert is
    an outlier in the first three quarters of the model's `depth` layers: one of the few whose huge activations a model
    can't do without (arXiv 2507.23279).
    """
    pooled = torch.cat(list(max_activations.values())).double()
    threshold = torch.maximum(pooled.quantile(0.995), pooled.max() / 10)
    end = {"none": 0, "super": depth * 3 / 4, "outliers": depth}[protect]
    return {layer: (largest > threshold) & (layer < end) for layer, largest in max_activations.items()}


def nearest_survivors(plan: LayerPlan, statistics: Statistics, count: int) -> dict[int, list[int]]:
    """Return, for each removed expert, the `count` survivors whose mean outputs are nearest to its.

    They take its tokens in a hash-routed layer, whose router has no next choice.
    The expert that it was merged into comes first. Those that calibration never reached come last.
    """
    routed = statistics.count.cpu()
    means = statistics.output_sum.cpu() / routed.where(routed > 0, 1)[:, None]
    distance = torch.cdist(means, means).masked_fill(routed == 0, torch.inf)
    for group in plan.groups or []:
        distance[torch.tensor(group)[:, None], torch.tensor(group)] = -1
    keep = torch.tensor(plan.keep)
    nearest = keep[distance[:, keep].argsort(dim=1, stable=True)[:, :count]].tolist()
    return {expert: survivors for expert, survivors in enumerate(nearest) if expert not in plan.keep}
