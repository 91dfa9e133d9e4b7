"""Work out how many GPUs a server can split a model over. This module imports no torch."""


def usable_gpus(available: int, heads: int, kv_heads: int) -> int:
    """Return the largest tensor-parallel size, up to `available`, that vLLM accepts for these attention heads.

    Each GPU takes an equal share of the query heads. The key-value heads are shared out equally too, or each is
    copied to equally many GPUs.
    """
    sizes = range(available, 1, -1)
    return next((size for size in sizes if heads % size == 0 and 0 in (kv_heads % size, size % kv_heads)), 1)
