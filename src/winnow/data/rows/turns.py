"""Read one turn of a conversation, in any of its usual spellings, and note what of it can't be read."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from winnow.data.rows.tools import tool_call
from winnow.data.rows.values import RowFault, as_list, as_object, as_text, is_blank, parse_json, strings

# Templates skip roles that they don't know, without a word.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "system_prompt", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")
_PART_KEYS = ("text", "value", "content", "refusal", *_REASONING_KEYS)
_RESULT_PARTS = ("text", "image", "image_url")
# The endings of fields that describe a turn, and are no part of it.
_METADATA = re.compile(
    r"(.*_)?(role|from|type|u?u?ids?|name|agent|model|source|lang|language|country|state|status|reason|date|time"
    r"|timestamp|created|at|signature|control|weight|mask|loss)"
)
_CALL_TAGS = re.compile(r"</?tool_call>")
_CALL_START = re.compile(r'(?:\[\s*)?\{\s*"')
_BROKEN_CALL = re.compile(r'\{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(.*)', re.DOTALL)


@dataclass
class Turn:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)  # as they were given
    left_out: list[str] = field(default_factory=list)  # the kinds of what can't be read


def results_apart(given: Any) -> Iterator[dict[str, Any]]:
    """Yield the turn with each tool result as a separate turn. Anthropic's form has them within the user's."""
    turn = {key.lower(): value for key, value in as_object(given, "messages").items()}
    parts = turn["content"] if _are_parts(turn.get("content")) else []
    results = [part for part in parts if part["type"] == "tool_result"]
    for result in results:
        content = _first(result, (*_CONTENT_KEYS, "output", "result"))
        yield {"role": "tool", "content": content, "tool_call_id": result.get("tool_use_id")}
    if not results:
        yield turn
    elif others := [part for part in parts if part not in results]:
        yield turn | {"content": others}


def read_turn(given: Mapping[str, Any]) -> Turn:
    name = _first(given, _ROLE_KEYS)
    if name is None or given.keys().isdisjoint(_CONTENT_KEYS + _CALL_KEYS):
        raise RowFault("each message must be an object with `role` and `content`, or with `from` and `value`")
    if (role := ROLES.get(str(name).strip().lower())) is None:
        raise RowFault(f"the role '{name}' is unknown. Rename it to one of: {', '.join(ROLES)}")
    read = [_first_key(given, keys) for keys in (_CONTENT_KEYS, _REASONING_KEYS, _CALL_KEYS)]
    parts: list[Any] = [given[key] if key else None for key in read]
    content, reasoning, calls = parts
    turn = Turn("assistant" if role == "call" else role, "", as_text(reasoning, "reasoning"))
    turn.calls += as_list(calls, "tool_calls")
    if role == "call" and not isinstance(content, str):
        turn.calls = turn.calls or as_list(content, name)
    # The data that a tool returns may have a `type` too.
    elif _are_parts(content) and (role != "tool" or all(str(part["type"]).endswith(_RESULT_PARTS) for part in content)):
        _add_parts(turn, content)
    elif role == "tool" and isinstance(content, list | dict):
        turn.content = json.dumps(content, ensure_ascii=False, default=str)
    else:
        turn.content = as_text(content, "content")
    if turn.role == "assistant" and (role == "call" or not turn.reasoning):
        _move_reasoning(turn)
    if role == "call" and turn.content:
        _move_calls(turn, name)
    turn.reasoning = turn.reasoning.strip()
    turn.left_out += (f"the field `{key[:40]}` of a message" for key in _unread(given, read, turn))
    return turn


def _move_reasoning(turn: Turn) -> None:
    """Move the reasoning that opens the turn's text."""
    if (text := turn.content.lstrip()).startswith("<think>") and "</think>" in text:
        thought, _, rest = text.removeprefix("<think>").partition("</think>")
        turn.reasoning, turn.content = f"{turn.reasoning}\n\n{thought}", rest.lstrip("\n")


def _move_calls(turn: Turn, role: str) -> None:
    """Move the calls out of the text of a turn whose role says that it calls. They may be in <tool_call> tags."""
    if turn.calls:  # from a field, which the text may repeat as JSON
        is_repeat = _CALL_START.match(turn.content.lstrip()) and all(
            tool_call(call, 0)["function"]["name"] in turn.content for call in turn.calls
        )
        turn.content = "" if is_repeat else turn.content
        return
    said = []
    for piece in [turn.content] if _CALL_START.match(turn.content.lstrip()) else _CALL_TAGS.split(turn.content):
        start = found.start() if (found := _CALL_START.search(piece)) else len(piece)
        said.append(piece[:start].strip())
        turn.calls += _written_calls(piece[start:].strip(), role)
    if turn.calls:
        turn.content = "\n\n".join(filter(None, said))
    else:
        turn.calls, turn.content = as_list(turn.content, role), ""


def _written_calls(text: str, role: str) -> list[Any]:
    if broken := _BROKEN_CALL.fullmatch(text):
        try:
            parse_json(text)
        except json.JSONDecodeError:
            return [{"name": broken[1], "arguments": broken[2]}]
    return as_list(text, role)


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _add_parts(turn: Turn, parts: list[dict[str, Any]]) -> None:
    for part in parts:
        kind, value = str(part["type"]), _first(part, _PART_KEYS)
        is_media = kind.removeprefix("input_").startswith(("image", "audio", "video"))
        if kind in ("tool_call", "tool_use"):
            turn.calls += as_list(value or part, "tool_call")
        elif _are_parts(value) and kind in _REASONING_KEYS:
            _add_parts(inner := Turn(turn.role, calls=turn.calls, left_out=turn.left_out), value)
            turn.reasoning += inner.reasoning + inner.content
        elif _are_parts(value) and not is_media:
            _add_parts(turn, value)
        elif is_media or isinstance(value, list | dict | bytes) or (value is None and not _is_empty_text(part)):
            turn.left_out.append(f"parts of type `{kind[:40]}`")
        elif kind in _REASONING_KEYS:
            turn.reasoning += as_text(value, "content")
        else:
            turn.content += as_text(value, "content")


def _is_empty_text(part: Mapping[str, Any]) -> bool:
    is_text = str(part["type"]).endswith(("text", *_REASONING_KEYS))
    return is_text and not any(
        text.strip() for key in part if not _METADATA.fullmatch(key) for text in strings(part[key])
    )


def _unread(given: Mapping[str, Any], read: list[str | None], turn: Turn) -> Iterator[str]:
    """Yield the fields with text that the turn does not have."""
    for key, value in given.items():
        if key not in read and key not in _ROLE_KEYS and value and not _METADATA.fullmatch(key):
            known = (turn.content, turn.reasoning, *strings(turn.calls))
            if not all(any(text.strip() in other for other in known) for text in strings(value)):
                yield key


def _first_key(entry: Mapping[str, Any], keys: Iterable[str]) -> str | None:
    return next((key for key in keys if key in entry and not is_blank(entry[key])), None)


def _first(entry: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return entry[key] if (key := _first_key(entry, keys)) else None
