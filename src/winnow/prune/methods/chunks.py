"""Choose how many probe tokens go through all of a layer's experts at once.

Each chunk launches every expert's kernels and reads every expert's weights anew, so small chunks are slow.
"""

from torch import Tensor

_LEAST_ELEMENTS = 2**24  # of the experts' outputs; any machine that can load a layer has room for these
_BYTES_PER_ELEMENT = 32  # up to five float32 copies of a chunk are alive at once, and the rest is a margin
_WIDTH_PER_TOKEN = 8  # with I / 8 tokens, a float32 copy of a chunk takes a twelfth of the experts' bytes in bfloat16


def tokens_per_chunk(down: Tensor, probe_tokens: int, free_bytes: int | None) -> int:
    """Return the chunk size for experts with the down projections [E, D, I].

    On a CPU it follows from the shape alone, because results there must not change by a bit with the free memory.
    So it does wherever `free_bytes` is unknown.
    """
    experts, stream_width, expert_width = down.shape
    per_token = experts * stream_width
    least = max(1, _LEAST_ELEMENTS // per_token)
    if down.is_cpu or free_bytes is None:
        return max(least, expert_width // _WIDTH_PER_TOKEN)
    gram_bytes = 4 * probe_tokens * experts**2
    fitting = max(1, (free_bytes - gram_bytes) // (_BYTES_PER_ELEMENT * per_token))
    # A power of two, so that small changes in free memory seldom change the rounding.
    return max(least, 1 << (fitting.bit_length() - 1))
