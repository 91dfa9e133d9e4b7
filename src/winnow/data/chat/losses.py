"""Check that all of a conversation is in its rendered text, and name what is not."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

from winnow.data.chat.fitting import NO_TEXT, as_json
from winnow.data.chat.markers import TEXT_PARTS, Rendering, marked_text
from winnow.data.rows.messages import Message
from winnow.data.rows.values import strings

_TEXT_OF = {"system": "system prompts", "user": "user text", "assistant": "assistant text", "tool": "tool results"}
_ESCAPES_AND_SIGNS = re.compile(r"\\+[nrt]|[\W_]")


@dataclass
class _Text:
    text: str
    last_found: int = 0  # searching on from here first keeps a long list of values from taking quadratic time

    def holds(self, piece: str) -> bool:
        """Return whether the text has the piece: as it is, escaped, or with other spacing, signs or letter case."""
        if self._has(piece) or self._has(as_json(piece)[1:-1]):
            return True
        return any(_letters(form) in self._only_letters for form in (piece, json.dumps(piece)))

    def holds_arguments(self, arguments: dict[str, Any] | str) -> bool:
        if self._has(as_json(arguments)):
            return True
        members = [*arguments, *arguments.values()] if isinstance(arguments, dict) else [arguments]
        return all(self._has(as_json(member)) or all(map(self.holds, _keys_and_values(member))) for member in members)

    def _has(self, piece: str) -> bool:
        if (place := self.text.find(piece, self.last_found)) < 0 and (place := self.text.find(piece)) < 0:
            return False
        self.last_found = place
        return True

    @cached_property
    def _only_letters(self) -> str:
        return _letters(self.text)


def losses(turns: Sequence[Message], tools: Sequence[Any], rendering: Rendering) -> list[str]:
    """Return the kind of each piece that the text lacks.

    A piece is looked for at its markers, since a short one may well occur elsewhere. Without any, all the text counts.
    """
    whole, places = _Text(rendering.text), rendering.places
    lost = ["tool definitions" for tool in tools if not whole.holds(tool["function"]["name"])]
    calls = _call_surroundings(rendering)
    for number, turn in enumerate(turns):
        for part, key in TEXT_PARTS.items():
            if (piece := marked_text(turn, key)) in ("", NO_TEXT):
                continue
            start, end = places.get((number, part)), places.get((number, f"{part}End"))
            enclosed = "" if start is None or end is None else rendering.text[start:end]
            if (places and not enclosed) or not (_Text(enclosed) if places else whole).holds(piece):
                lost.append(_TEXT_OF[turn["role"]] if key == "content" else key)
        for place, call in enumerate(turn.get("tool_calls", ())):
            found = _Text(calls.get((number, f"Call{place}"), "")) if places else whole
            if not (found.holds(call["function"]["name"]) and found.holds_arguments(call["function"]["arguments"])):
                lost.append("tool calls")
    return lost + ["names of the tools that gave a result"] * _misnamed_results(turns, rendering)


def lacks_descriptions(tools: Sequence[Any], text: str) -> bool:
    """Return whether the text lacks an argument's name, a description or a choice of any tool."""
    return not all(map(_Text(text).holds, (piece for tool in tools for piece in _described(tool["function"]))))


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
    if isinstance(value, list | dict):
        for member in chain(*value.items()) if isinstance(value, dict) else value:
            yield from _keys_and_values(member)
    elif value is not None:
        yield json.dumps(value) if isinstance(value, bool) else str(value)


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


def _letters(text: str) -> str:
    return _ESCAPES_AND_SIGNS.sub("", text).casefold()
