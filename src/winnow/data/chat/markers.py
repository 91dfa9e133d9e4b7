"""Put markers around the parts of a conversation's turns, to see where a chat template puts each, if anywhere."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from winnow.data.rows.messages import Message

TEXT_PARTS = {"Thought": "reasoning", "Text": "content"}  # a marker's part -> the message's key

# Letters and digits, which no template escapes or trims.
_MARKER = re.compile(r"WinnowMarker(\d+)((?:Text|Thought)(?:End)?|Call\d+)Q")


class Mark(NamedTuple):
    turn: int
    part: str
    place: int  # in the text without markers
    start: int  # in the text with them
    end: int


@dataclass(frozen=True)
class Rendering:
    """A Rendering is a rendered conversation, with the places of its markers."""

    marked: str
    text: str  # without the markers
    marks: list[Mark]
    places: dict[tuple[int, str], int]  # by turn and part, in the order in which they first occur

    @classmethod
    def of(cls, marked: str) -> Self:
        marks: list[Mark] = []
        places: dict[tuple[int, str], int] = {}
        removed = 0
        for match in _MARKER.finditer(marked):
            marks.append(mark := Mark(int(match[1]), match[2], match.start() - removed, *match.span()))
            places.setdefault((mark.turn, mark.part), mark.place)
            removed += len(match[0])
        return cls(marked, _MARKER.sub("", marked), marks, places)


def marker(turn: int, part: str) -> str:
    return f"WinnowMarker{turn}{part}Q"


def marked_text(message: Message, key: str) -> str:
    """Return the piece of a message's text that the markers enclose."""
    core = message.get(key, "").strip()  # templates trim it
    # Some know a tool's result by the tags at the ends of a user's turn.
    if message["role"] == "user" and core.startswith("<") and core.endswith(">"):
        return core[core.index(">") + 1 : core.rindex("<")].strip() or core
    return core


def with_markers(message: Message, number: int, *, keeps_text: bool = True) -> Message:
    def named(call: dict[str, Any], place: int) -> dict[str, Any]:
        name = marker(number, f"Call{place}") + call["function"]["name"]
        return call | {"function": call["function"] | {"name": name}}

    marked = dict(message)
    for part, key in TEXT_PARTS.items():
        if core := marked_text(message, key):
            before, _, after = message[key].rpartition(core)
            inside = core if keeps_text else ""
            marked[key] = f"{before}{marker(number, part)}{inside}{marker(number, part + 'End')}{after}"
    if "tool_calls" in message:
        marked["tool_calls"] = [named(call, place) for place, call in enumerate(message["tool_calls"])]
    return marked


def equal_questions(turns: Sequence[Message]) -> dict[int, int]:
    """Return, for each turn of the user's that repeats an earlier one, the number of the first.

    Some templates compare the user's turns, so equal ones must get equal markers. `renumbered` tells them apart again.
    """
    first: dict[str, int] = {}
    questions = ((number, turn["content"]) for number, turn in enumerate(turns) if turn["role"] == "user")
    return {number: first[text] for number, text in questions if first.setdefault(text, number) != number}


def renumbered(marked: str, equals: dict[int, int]) -> str:
    numbers: dict[tuple[int, str], list[int]] = {}  # the next one is last
    for part in ("Text", "TextEnd"):
        for number, first in reversed(equals.items()):
            numbers.setdefault((first, part), []).append(number)
    for (first, _), later in numbers.items():
        later.append(first)

    def next_marker(match: re.Match[str]) -> str:
        left = numbers.get((int(match[1]), match[2]))
        return marker(left.pop(), match[2]) if left else match[0]

    return _MARKER.sub(next_marker, marked) if equals else marked


def answers_in_context(turns: Sequence[Message]) -> Iterator[tuple[int, list[int]]]:
    """Yield the number of each assistant's turn, with those of a few turns before it that a template accepts.

    Rendering all the turns before each would take quadratic time.
    """
    question = step = 0
    for number, turn in enumerate(turns):
        if turn["role"] == "user":
            question = number
        elif turn["role"] == "assistant":
            yield number, [question, *range(step, number)] if step > question else list(range(question, number))
            if turn["content"].strip() or len(turn) > 2:  # an empty one has no marker to compare from
                step = number
