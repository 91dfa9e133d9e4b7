"""Spend a budget of bytes on tensors, so that their summed loss is least. This module imports no torch."""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

Key = TypeVar("Key", bound=str | tuple[int, ...])


HEAD, EMBEDDINGS = "head", "embeddings"  # among the sensitivities, where a dense matrix goes by its module's path


def expert_matrix(layer: int, role: str) -> str:
    """Return the name among the sensitivities of a layer's `gate`, `up` or `down` projections, all experts together."""
    return f"experts.{layer}.{role}"


def predicted_loss(bits: float, removed_share: float) -> float:
    """Return the answer KL of a GGUF file with so many bits a weight, and that share of its experts removed.

    The constants are Granite's, from docs/sizes.md. They serve only to choose which files are built and measured.
    """
    return 0.15 * 4 ** (3 - bits) + 2 * removed_share**2


class Option(NamedTuple):
    """One way to store a tensor."""

    name: str
    size_bytes: int
    loss: float


def allocate(options: Mapping[Key, Sequence[Option]], budget: int) -> dict[Key, Option]:
    """Return an option for each tensor. The smallest of each must fit together.

    From those, it always takes the step up that saves the most loss per byte and still fits. That is the knapsack's
    best answer but for the last steps, whose bytes go to smaller tensors.
    """
    chosen = {
        tensor: min(some, key=lambda option: (option.size_bytes, option.loss)) for tensor, some in options.items()
    }
    spare = budget - sum(option.size_bytes for option in chosen.values())

    def steps_up(tensor: Key) -> list[tuple[float, Key, Option, Option]]:
        now = chosen[tensor]
        better = (option for option in options[tensor] if option.loss < now.loss and option.size_bytes > now.size_bytes)
        return [((to.loss - now.loss) / (to.size_bytes - now.size_bytes), tensor, now, to) for to in better]

    steps = sorted(step for tensor in options for step in steps_up(tensor))
    while steps:
        _, tensor, now, to = heapq.heappop(steps)
        if chosen[tensor] == now and to.size_bytes - now.size_bytes <= spare:
            chosen[tensor], spare = to, spare - (to.size_bytes - now.size_bytes)
            for step in steps_up(tensor):
                heapq.heappush(steps, step)
    return chosen
