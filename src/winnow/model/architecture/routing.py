"""Compute what a router chooses once some of its experts are gone."""

import torch
from torch import Tensor

from winnow.model.architecture.layout import Routing


def route(routing: Routing, logits: Tensor, bias: Tensor | None, alive: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ids and gates, [..., K], of a router that has only the experts where `alive`, [..., E], is true."""
    preference = preferences(routing, logits, bias, alive)
    if routing.top_groups < routing.groups:
        by_group = preference.unflatten(-1, (routing.groups, -1))
        is_open = torch.zeros_like(by_group[..., 0], dtype=torch.bool).scatter(-1, open_groups(routing, by_group), True)
        preference = by_group.masked_fill(~is_open[..., None], -torch.inf).flatten(-2)
    index = preference.topk(routing.top_k).indices
    logits = torch.where(alive, logits, -torch.inf)
    top = logits.gather(-1, index)
    if routing.scoring == "softmax":
        gates = (top - (top if routing.normalise else logits).logsumexp(-1, keepdim=True)).exp()
    else:
        gates = top.sigmoid()
        if routing.normalise:
            gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)
    return index, gates * routing.scale


def preferences(routing: Routing, logits: Tensor, bias: Tensor | None, alive: Tensor) -> Tensor:
    """Return what the router ranks experts by. The selection bias counts here, and not in the gates."""
    preference = torch.where(alive, logits, -torch.inf)
    only_order_counts = bias is None and routing.top_groups == routing.groups
    if routing.bias_on == "scores" and not only_order_counts:
        preference = preference.sigmoid() if routing.scoring == "sigmoid" else preference.softmax(-1)
    return torch.where(alive, preference if bias is None else preference + bias, -torch.inf)


def open_groups(routing: Routing, by_group: Tensor) -> Tensor:
    """Return the groups that a token may choose from, given its preferences [..., groups, E / groups]."""
    return by_group.topk(routing.group_best).values.sum(-1).topk(routing.top_groups).indices
