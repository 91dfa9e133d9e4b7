"""Check that all of a conversation is in its rendered text, and name what is not."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from winnow.data.fitting import NO_TEXT
from winnow.data.markers import TEXT_PARTS, Rendering, marked_text
from winnow.data.messages import Message
from winnow.data.values import strings

_TEXT_OF = {"system": "system prompts", "user": "user text", "assistant": "assistant text", "tool": "tool results"}
_ESCAPES_AND_SIGNS = re.compile(r"\\+[nrt]|[\W_]")


def losses(turns: Sequence[Message], tools: Sequence[Any], rendering: Rendering) -> list[str]:
    """Return the kind of each piece that the text lacks.

    A piece is looked for at its markers, since a short one may well occur elsewhere. Without any, all the text counts.
    """
    text, places = rendering.text, rendering.places
    lost = ["tool definitions" for tool in tools if not _holds(text, tool["function"]["name"])]
    calls = _call_surroundings(rendering)
    for number, turn in enumerate(turns):
        for part, key in TEXT_PARTS.items():
            if (piece := marked_text(turn, key)) in ("", NO_TEXT):
                continue
            start, end = places.get((number, part)), places.get((number, f"{part}End"))
            is_enclosed = start is not None and end is not None
            if not ((is_enclosed or not places) and _holds(text[start:end], piece)):
                lost.append(_TEXT_OF[turn["role"]] if key == "content" else key)
        for place, call in enumerate(turn.get("tool_calls", ())):
            found = calls.get((number, f"Call{place}"), "") if places else text
            pieces = (call["function"]["name"], *_keys_and_values(call["function"]["arguments"]))
            lost += [] if all(_holds(found, piece) for piece in pieces) else ["tool calls"]
    return lost + ["names of the tools that gave a result"] * _misnamed_results(turns, rendering)


def lacks_descriptions(tools: Sequence[Any], text: str) -> bool:
    """Return whether the text lacks an argument's name, a description or a choice of any tool."""
    return not all(_holds(text, piece) for tool in tools for piece in _described(tool["function"]))


def _call_surroundings(rendering: Rendering) -> dict[tuple[int, str], str]:
    """Return the text around each call's name, up to the markers before and after it."""
    edges = [0, *(mark.place for mark in rendering.marks), len(rendering.text)]
    found: dict[tuple[int, str], str] = {}
    for mark, start, end in zip(rendering.marks, edges, edges[2:], strict=False):
        if mark.part.startswith("Call"):
            found[mark.turn, mark.part] = found.get((mark.turn, mark.part), "") + rendering.text[start:end]
    return found


def _misnamed_results(turns: Sequence[Message], rendering: Rendering) -> int:
    """Count the results that the template heads with the name of another call, as gpt-oss's does with the latest."""
    count = 0
    for name, result in pairwise(rendering.marks):
        is_repeated_name = name.part.startswith("Call") and name.place != rendering.places[name.turn, name.part]
        if is_repeated_name and result.part == "Text" and "name" in turns[result.turn]:
            call = turns[name.turn]["tool_calls"][int(name.part.removeprefix("Call"))]
            count += call["function"]["name"] != turns[result.turn]["name"]
    return count


def _keys_and_values(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from map(str, value)
    if isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _keys_and_values(member)
    elif value is not None:
        yield str(value)


def _described(schema: Any) -> Iterator[str]:
    members = schema.items() if isinstance(schema, dict) else enumerate(schema) if isinstance(schema, list) else ()
    for key, value in members:
        if key == "properties" and isinstance(value, dict):
            yield from value
            yield from _described(list(value.values()))
        elif key in ("description", "enum", "returns"):
            yield from _described(value) if isinstance(value, dict) else strings(value)
        else:
            yield from _described(value)


def _holds(text: str, piece: str) -> bool:
    """Return whether the text has the piece, as it is, escaped, or with other spacing or letter case."""
    if piece in text:
        return True
    escaped = [json.dumps(piece, ensure_ascii=is_ascii)[1:-1] for is_ascii in (False, True)]
    if any(form in text for form in escaped):
        return True
    letters = _letters(text)
    return any(_letters(form) in letters for form in (piece, escaped[1]))


def _letters(text: str) -> str:
    return _ESCAPES_AND_SIGNS.sub("", text).casefold()
