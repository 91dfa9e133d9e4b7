"""Name artifacts by a key: a readable label, and a fingerprint of everything that decides their content.

A fingerprint covers the keys upstream of it, so runs with different settings share what they can.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from winnow.store.files import fingerprint


@dataclass(frozen=True)
class KeyRecipe:
    """A fixed order of a fingerprint's parts, which keeps the keys that a release has given out.

    A setting or input that an artifact declares and `covers` does not name is appended to `parts`, so a stage
    that gains one needs no change to its recipe.
    """

    tag: str
    covers: frozenset[str]
    parts: Callable[[Any], list[object]]


def new_key(label: str, tag: str, version: int, *parts: object) -> str:
    readable = re.sub(r"[^A-Za-z0-9_.+]+", "-", label).strip("-.")[:90] or tag
    return f"{readable}-{fingerprint(tag, version, *parts)}"


def shard_key(key: str, index: int, count: int) -> str:
    return f"{key}@{index + 1}of{count}"
