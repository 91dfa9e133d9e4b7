"""The table of methods. Functions are named, not imported, so that reading the config needs no torch."""

import difflib
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Method:
    kind: Literal["score"]
    function: str  # `module:name` within winnow.methods


METHODS = {
    "reap": Method("score", "scores:reap"),
    "frequency": Method("score", "scores:frequency"),
}


def find_method(name: str) -> Method:
    """Raises ValueError, listing the known names."""
    if name not in METHODS:
        near = "".join(f" Did you mean `{match}`?" for match in difflib.get_close_matches(name, METHODS, n=1))
        raise ValueError(f"`{name}` is not a method.{near} The methods are: {', '.join(METHODS)}")
    return METHODS[name]
