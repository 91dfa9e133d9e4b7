"""What a router chooses once some of its experts are gone."""

import torch
from torch import Tensor

from winnow.models.layout import Routing


def route(routing: Routing, logits: Tensor, bias: Tensor | None, alive: Tensor) -> tuple[Tensor, Tensor]:
    """The ids and gates, [..., K], of a checkpoint that holds only the experts where `alive`, [..., E], is true."""
    preference = preferences(routing, logits, bias, alive)
    if routing.groups > 1:
        by_group = preference.unflatten(-1, (routing.groups, -1))
        chosen = by_group.topk(2).values.sum(-1).topk(routing.top_groups).indices
        is_open = torch.zeros_like(by_group[..., 0], dtype=torch.bool).scatter(-1, chosen, True)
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
    """What the router ranks experts by. The selection bias counts here, and not in the gates."""
    preference = logits.sigmoid() if routing.scoring == "sigmoid" else logits
    return torch.where(alive, preference if bias is None else preference + bias, -torch.inf)
