"""Work out how many GPUs a server's command gets for `{gpus}`. This module imports no torch."""

import re

from winnow.model.architecture.split import Split

_EXPERT_PARALLEL = re.compile(r"\s(--enable[-_]expert[-_]parallel|-ep)(\s|$)")


def splitting_gpus(available: int, split: Split, command: str) -> int:
    """Return the largest tensor-parallel size, up to `available`, that vLLM accepts with that command."""
    is_expert_parallel = bool(_EXPERT_PARALLEL.search(command))
    return next((gpus for gpus in range(available, 1, -1) if split.allows(gpus, is_expert_parallel)), 1)
