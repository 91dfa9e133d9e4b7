"""Apply stop strings on our side, since a server takes only a few and may leave them in its answer."""

from collections.abc import Sequence

_MOST_SENT = 4  # the limit of OpenAI's API, and vLLM's default


def cut_at_stops(text: str, stops: Sequence[str]) -> str:
    """Return the text before the stop strings, which are applied in turn, as EvalPlus and lm-eval apply them."""
    for stop in filter(None, stops):
        text = text.partition(stop)[0]
    return text


def stops_to_send(stops: Sequence[str]) -> list[str]:
    """Return the stop strings to give a server, so that it need not generate up to the cap.

    Of too many, the shortest are chosen, as the likeliest to occur. One that can overlap an earlier stop string is left
    out, because the server would remove the part that they share, and `cut_at_stops` would then miss that one.
    """
    distinct = list(dict.fromkeys(filter(None, stops)))  # vLLM refuses an empty one
    safe = (stop for n, stop in enumerate(distinct) if not any(_can_overlap(stop, other) for other in distinct[:n]))
    return sorted(safe, key=len)[:_MOST_SENT]


def _can_overlap(one: str, other: str) -> bool:
    """Return whether either string can begin after the other's first character and before its end."""
    return any(
        earlier.startswith(later, start) or later.startswith(earlier[start:])
        for earlier, later in ((one, other), (other, one))
        for start in range(1, len(earlier))
    )
