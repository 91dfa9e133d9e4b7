"""List the requests from which the model writes the source `self-generated`."""

import random
import tomllib
from collections.abc import Iterator
from itertools import count
from pathlib import Path

NAME = "self-generated"


def requests_by_subject() -> list[list[str]]:
    groups = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")).values()
    return [[form.format(topic) for form in group["forms"] for topic in group["topics"]] for group in groups]


def requests(seed: int, is_heldout: bool) -> Iterator[str]:
    """Yield requests without end. The subjects take turns, and a quarter of each is for held-out text alone."""
    generator = random.Random(seed)
    orders = [sorted(group, key=lambda _: generator.random()) for group in requests_by_subject()]
    shares = [order[: len(order) // 4] if is_heldout else order[len(order) // 4 :] for order in orders]
    for turn in count():
        yield from (share[turn % len(share)] for share in shares)
