"""Convert a conversation in any of its usual spellings to messages of one form.

Each has `role` and `content`. An assistant's may have `reasoning` and `tool_calls`, and a tool's the `tool_call_id`
and `name` of the call that it answers.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from winnow.data.tools import tool_call
from winnow.data.values import RowFault, as_list, as_object, as_text, is_blank

Message = dict[str, Any]

# Templates skip roles that they don't know, without a word.
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_CONTENT_KEYS = ("content", "value", "text", "system_prompt")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_RESULT_PARTS = ("text", "image", "image_url")
_CALL_KEYS = ("tool_calls", "function_call")


def conversation(turns: Iterable[Any]) -> tuple[Message, ...]:
    messages: list[Message] = []
    unanswered: list[tuple[Any, dict[str, Any]]] = []  # the source's id, and the call
    call_count = 0
    for turn in chain.from_iterable(map(_results_apart, turns)):
        role, content, reasoning, given_calls = _read_turn(turn)
        message: Message = {"role": role, "content": content, **({"reasoning": reasoning} if reasoning else {})}
        if given_calls:
            calls = message["tool_calls"] = [tool_call(raw, call_count + n) for n, raw in enumerate(given_calls, 1)]
            ids = [as_object(raw, "tool_calls").get("id") for raw in given_calls]
            unanswered, call_count = list(zip(ids, calls, strict=True)), call_count + len(calls)
        if role == "tool" and unanswered:
            place = next((n for n, (call_id, _) in enumerate(unanswered) if call_id == turn.get("tool_call_id")), 0)
            _, call = unanswered.pop(place)
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        messages.append(message)
    return tuple(messages)


def is_plain(text: Any) -> bool:
    """Return whether `conversation` would leave the text as it is."""
    return isinstance(text, str) and "<think>" not in text


def _results_apart(given: Any) -> Iterator[Message]:
    """Yield the turn with each tool result as a separate turn. Anthropic's form has them within the user's."""
    turn = {key.lower(): value for key, value in as_object(given, "messages").items()}
    parts = turn["content"] if _are_parts(turn.get("content")) else []
    results = [part for part in parts if part["type"] == "tool_result"]
    for result in results:
        yield {"role": "tool", "content": _first(result, _CONTENT_KEYS), "tool_call_id": result.get("tool_use_id")}
    if not results:
        yield turn
    elif others := [part for part in parts if part not in results]:
        yield turn | {"content": others}


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _read_turn(turn: Mapping[str, Any]) -> tuple[str, str, str, list[Any]]:
    """Return the turn's role, content, reasoning and calls."""
    name = _first(turn, ("role", "from"))
    if name is None or turn.keys().isdisjoint(_CONTENT_KEYS + _CALL_KEYS):
        raise RowFault("each message must be an object with `role` and `content`, or with `from` and `value`")
    if (role := _ROLES.get(str(name).strip().lower())) is None:
        raise RowFault(f"the role '{name}' is unknown. Rename it to one of: {', '.join(_ROLES)}")
    content, calls = _first(turn, _CONTENT_KEYS), as_list(_first(turn, _CALL_KEYS), "tool_calls")
    reasoning = as_text(_first(turn, _REASONING_KEYS), "reasoning")
    if role == "call":
        return "assistant", "", reasoning, calls or as_list(content, name)
    # The data that a tool returns may have a `type` too.
    if _are_parts(content) and (role != "tool" or all(str(part["type"]).endswith(_RESULT_PARTS) for part in content)):
        content, thought, called = _read_parts(content)
        reasoning, calls = reasoning + thought, calls + called
    elif role == "tool" and isinstance(content, list | dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    content = as_text(content, "content")
    if role == "assistant" and not reasoning and content.lstrip().startswith("<think>") and "</think>" in content:
        reasoning, _, content = content.lstrip().removeprefix("<think>").partition("</think>")
        content = content.lstrip("\n")
    return role, content, reasoning.strip(), calls


def _read_parts(parts: list[dict[str, Any]]) -> tuple[str, str, list[Any]]:
    """Return the text, reasoning and calls. Images and sound are left out."""
    text, reasoning, calls = "", "", []
    for part in parts:
        value = _first(part, ("text", "value", "content", *_REASONING_KEYS))
        if part["type"] in _REASONING_KEYS:
            reasoning += as_text(value, "content")
        elif part["type"] in ("tool_call", "tool_use"):
            calls += as_list(value or {"arguments": part.get("input"), **part}, "tool_call")
        elif not str(part["type"]).removeprefix("input_").startswith(("image", "audio", "video")):
            text += _read_parts(value)[0] if _are_parts(value) else as_text(value, "content")
    return text, reasoning, calls


def _first(entry: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next((entry[key] for key in keys if key in entry and not is_blank(entry[key])), None)
