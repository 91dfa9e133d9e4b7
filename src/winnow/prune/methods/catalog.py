"""List the methods. Their functions are named, not imported, so that reading the config needs no torch."""

import difflib
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from winnow.errors import WinnowError
from winnow.model.architecture.layout import Ability, Layout

REFIT = "+refit"

# The steps that may follow a plan, as suffixes of a method and in this order, with what each needs of the model.
LATER_STEPS: dict[str, Ability | None] = {"refit": "refit"}


@dataclass(frozen=True)
class Method:
    # score: Evidence -> a score per expert.  search: (Evidence, kept) -> LayerPlan.
    # merge: Evidence -> Merge.
    kind: Literal["score", "search", "merge"]
    function: str  # `module:name` within winnow.prune.methods
    reroutes: bool = False  # whether it works out what the router would choose
    weights_answers: bool = False  # whether its probe is weighted by `methods.calibration`; published ones are not
    reads_added_text: bool = False  # of `add_general_text`; published ones read `dataset` alone, as in their papers


METHODS = {
    "reconstruct": Method(
        "search", "reconstruct:reconstruct", reroutes=True, weights_answers=True, reads_added_text=True
    ),
    "reap": Method("score", "scores:reap"),
    "frequency": Method("score", "scores:frequency"),
    "ean_sum": Method("score", "scores:ean_sum"),
    "ean_mean": Method("score", "scores:ean_mean"),
    "weighted_ean_sum": Method("score", "scores:weighted_ean_sum"),
    "weighted_frequency_sum": Method("score", "scores:weighted_frequency_sum"),
    "ean_ca": Method("score", "scores:ean_ca"),
    "max_activations": Method("score", "scores:max_activations"),
    "weighted_energy": Method("score", "scores:weighted_energy"),
    "razor": Method("score", "scores:razor", reroutes=True),
    "random": Method("score", "scores:random"),
    "hc_smoe": Method("merge", "merges:hc_smoe"),
    "m_smoe": Method("merge", "merges:m_smoe"),
    "submoe": Method("merge", "merges:submoe"),
    "ream": Method("merge", "merges:ream", reroutes=True),
}


def best_method(unable: Container[str] = ()) -> str:
    """Return the best method that we have measured, of those that need none of these abilities."""
    return ("weighted_energy" if "reroute" in unable else "reconstruct") + ("" if "refit" in unable else REFIT)


BEST_METHOD = best_method()  # the default


def split_method(name: str) -> tuple[str, list[str]]:
    """Return the method that makes the plan, and the steps that follow it."""
    planner, *steps = name.split("+")
    return planner, steps


def find_method(name: str) -> Method:
    """Return the method that plans for `name`. An unknown name raises a ValueError that lists the known ones."""
    planner, steps = split_method(name)
    if planner not in METHODS or steps != [step for step in LATER_STEPS if step in steps]:
        suffixes = [f"+{step}" for step in LATER_STEPS]
        names = [known + suffix for suffix in ("", *suffixes) for known in METHODS]
        near = "".join(f" Did you mean `{match}`?" for match in difflib.get_close_matches(name, names, n=1))
        raise ValueError(
            f"`{name}` is not a method.{near} Any of these may end in {''.join(suffixes)}: {', '.join(METHODS)}"
        )
    return METHODS[planner]


def check_method(layout: Layout, name: str) -> None:
    """Refuse a method that needs something which the model does not allow."""
    method = find_method(name)
    needs: list[Ability | None] = ["reroute" if method.reroutes else None, "merge" if method.kind == "merge" else None]
    for ability in needs + [LATER_STEPS[step] for step in split_method(name)[1]]:
        if ability and (reason := layout.unable.get(ability)):
            other = best_method(layout.unable)
            raise WinnowError(
                f"method={name} can't be used on this model: {reason}. Or choose another, such as {other}."
            )
