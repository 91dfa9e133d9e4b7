"""Detect an answer that ends in a loop, which is how a damaged model usually fails."""

import re

_LEAST_REPEATS, _LEAST_LENGTH, _LONGEST_PERIOD = 3, 120, 2000  # the last two in characters


def ends_in_a_loop(text: str) -> bool:
    """Return whether the text ends in repeats. All numbers are treated as equal, since a loop often counts."""
    tail = re.sub(r"\d+", "0", text[-2 * _LEAST_REPEATS * _LONGEST_PERIOD :])
    for period in range(1, min(_LONGEST_PERIOD, len(tail) // _LEAST_REPEATS) + 1):
        length = max(_LEAST_LENGTH, _LEAST_REPEATS * period)
        if length <= len(tail) and tail[period - length :] == tail[-length:-period]:
            return True
    return False
