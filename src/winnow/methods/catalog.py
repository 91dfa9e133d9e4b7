"""The table of methods. Functions are named, not imported, so that reading the config needs no torch."""

import difflib
from dataclasses import dataclass
from typing import Literal

from winnow.architecture.layout import Ability, Layout
from winnow.errors import WinnowError

REFIT = "+refit"


@dataclass(frozen=True)
class Method:
    # score: Evidence -> a score per expert.  search: (Evidence, kept) -> LayerPlan.
    # merge: Evidence -> Merge.
    kind: Literal["score", "search", "merge"]
    function: str  # `module:name` within winnow.methods
    reroutes: bool = False  # whether it works out what the router would choose


METHODS = {
    "reconstruct": Method("search", "reconstruct:reconstruct", reroutes=True),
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


def find_method(name: str) -> Method:
    """The method that plans for `name`, which may end in +refit. Raises ValueError, listing the known names."""
    if (method := METHODS.get(name.removesuffix(REFIT))) is None:
        names = [*METHODS, *(known + REFIT for known in METHODS)]
        near = "".join(f" Did you mean `{match}`?" for match in difflib.get_close_matches(name, names, n=1))
        raise ValueError(f"`{name}` is not a method.{near} Any of these may end in {REFIT}: {', '.join(METHODS)}")
    return method


def check_method(layout: Layout, name: str) -> None:
    method = find_method(name)
    needs: dict[Ability, bool] = {
        "reroute": method.reroutes,
        "merge": method.kind == "merge",
        "refit": name.endswith(REFIT),
    }
    for ability, is_needed in needs.items():
        if is_needed and (reason := layout.unable.get(ability)):
            raise WinnowError(f"method={name} can't be used on this model: {reason}. Or choose another, such as reap.")
