"""How many experts a ratio leaves, and whether the router can work with that many."""

import math
from fractions import Fraction

from winnow.errors import WinnowError
from winnow.models.layout import Layout


def kept_experts(layout: Layout, ratio: float) -> int:
    """Experts left per layer. Refuses a ratio that the model can't take, naming the nearest that it can."""
    kept = layout.experts - math.floor(layout.experts * Fraction(str(ratio)))  # in floats, 100 × 0.29 < 29
    fault = _fault(layout, kept)
    if fault is None:
        return kept
    workable = [count for count in range(1, layout.experts) if _fault(layout, count) is None]
    if not workable:
        raise WinnowError(f"ratio={ratio} {fault}. No ratio works for this model; choose another.")
    nearest = min(workable, key=lambda count: abs(count - kept))
    suggestion = math.ceil(Fraction(layout.experts - nearest, layout.experts) * 10**5) / 10**5
    raise WinnowError(f"ratio={ratio} {fault}. The nearest that works is ratio={suggestion}, which keeps {nearest}.")


def _fault(layout: Layout, kept: int) -> str | None:
    routing = layout.routing
    leaves = f"leaves {kept} of {layout.experts} experts"
    if kept == layout.experts:
        return f"removes none of the {layout.experts} experts"
    if kept < routing.top_k:
        return f"{leaves}, but each token is routed to {routing.top_k}"
    if kept % routing.groups:
        return f"{leaves}, which the router's {routing.groups} groups can't share equally"
    per_group = kept // routing.groups
    if layout.family.grouped and per_group < 2:
        return f"{leaves}, but the router scores each of its {routing.groups} groups by the best two"
    if per_group * routing.top_groups < routing.top_k:
        return f"{leaves}, too few for a token to find {routing.top_k} in its {routing.top_groups} groups"
    return None
