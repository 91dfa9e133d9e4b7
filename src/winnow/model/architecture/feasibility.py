"""Work out how many experts a ratio leaves, and whether the router can work with that many."""

import math
from fractions import Fraction

from winnow.errors import WinnowError
from winnow.model.architecture.layout import Layout


def kept_experts(layout: Layout, ratio: float, multiple_of: int = 1) -> int:
    """Return the experts left per layer. A ratio that the model can't take is refused, naming the nearest it can."""
    kept = layout.experts - math.floor(layout.experts * Fraction(str(ratio)))  # in floats, 100 × 0.29 < 29
    kept -= kept % _step(layout, multiple_of)  # down, so that the model is no larger than was asked for
    fault = _fault(layout, kept)
    if fault is None:
        return kept
    setting = f"ratio={ratio}" + (f" with multiple_of={multiple_of}" if multiple_of > 1 else "")
    if not (workable := workable_counts(layout, multiple_of)):
        remedy = "Lower multiple_of" if multiple_of > 1 else "No ratio works for this model; choose another"
        raise WinnowError(f"{setting} {fault}. {remedy}.")
    nearest = min(workable, key=lambda count: abs(count - kept))
    suggestion = ratio_keeping(layout, nearest)
    raise WinnowError(f"{setting} {fault}. The nearest that works is ratio={suggestion}, which keeps {nearest}.")


def workable_counts(layout: Layout, multiple_of: int = 1) -> list[int]:
    """Return every smaller number of experts that the router can work with, ascending."""
    step = _step(layout, multiple_of)
    return [count for count in range(step, layout.experts, step) if _fault(layout, count) is None]


def ratio_keeping(layout: Layout, count: int) -> float:
    return math.ceil(Fraction(layout.experts - count, layout.experts) * 10**5) / 10**5


def expert_count_warning(layout: Layout, count: int) -> str | None:
    """Return a warning if some servers can't run a checkpoint with `count` experts per layer."""
    if count % 4 == 0:
        return None
    fault = f"Some of vLLM's kernels on B200 GPUs need an expert count that is divisible by 4, and {count} is not."
    # A merge that keeps the router keeps the original's count, whatever `multiple_of` is.
    return fault if count == layout.experts else f"{fault} Winnow's setting `multiple_of=4` gives such a count."


def _step(layout: Layout, multiple_of: int) -> int:
    return math.lcm(multiple_of, layout.routing.groups) if multiple_of > 1 else 1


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
    if per_group < 2:
        return f"{leaves}, but the router needs two in each of its {routing.groups} groups"
    if per_group * routing.top_groups < routing.top_k:
        return f"{leaves}, too few for a token to find {routing.top_k} in its {routing.top_groups} groups"
    return None
