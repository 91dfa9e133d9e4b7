"""Recognise a dataset row by its shape, as plain text or a conversation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from winnow.storage import fingerprint

Message = dict[str, Any]

_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("instruction", "answer"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("query", "answer"),
)

# Templates skip roles that they don't know, without a word.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "ai": "assistant", "model": "assistant"},
}


@dataclass(frozen=True)
class Example:
    """Plain `text`, or `messages` with the tools that they may call."""

    text: str = ""
    messages: tuple[Message, ...] = ()
    tools: tuple[Any, ...] = ()

    @property
    def content(self) -> str:
        return self.text or "\n\n".join(message["content"] for message in self.messages)

    @property
    def digest(self) -> str:
        return fingerprint(self.text, self.messages, self.tools)


def recognise(row: Mapping[str, Any]) -> Example:
    """Raises ValueError for a shape that is not known."""
    columns = {name.strip().lower(): value for name, value in row.items()}
    filled = {name: value for name, value in columns.items() if value not in (None, "", [])}
    # Filled columns decide first, since Arrow pads each row with nulls for the columns of other rows.
    for present in (filled, columns):
        if "messages" in present:
            messages = tuple(_message(message) for message in _list(present, "messages"))
            return Example(messages=messages, tools=tuple(_list(present, "tools")))
        for question, answer in _PAIRS:
            if question in present and answer in present:
                return Example(messages=_exchange(present, question, answer))
        if "text" in present:
            return Example(text=_text(present, "text"))
    known = ", ".join(["text", "messages", *(" + ".join(pair) for pair in _PAIRS)])
    raise ValueError(f"its columns ({', '.join(row)}) match no known shape. Rename them to one of: {known}")


def _exchange(row: Mapping[str, Any], question: str, answer: str) -> tuple[Message, ...]:
    if row.get("choices") or row.get("options"):
        raise ValueError("multiple-choice rows are not supported. Write the options into the question's text")
    asked = "\n\n".join(part for part in (_text(row, column) for column in (question, "input", "context")) if part)
    turns = [("system", _text(row, "system"))] if row.get("system") else []
    for pair in [*_list(row, "history"), [asked, _text(row, answer)]]:
        if not (isinstance(pair, list) and [type(turn) for turn in pair] == [str, str]):
            raise ValueError("`history` must be a list of [question, answer] pairs")
        turns += zip(("user", "assistant"), pair, strict=True)
    return tuple({"role": role, "content": content} for role, content in turns)


def _message(message: Any) -> Message:
    if not isinstance(message, dict) or "role" not in message or not {"content", "tool_calls"} & set(message):
        raise ValueError("each of `messages` must be an object with `role` and `content`")
    if (role := _ROLES.get(str(message["role"]).lower())) is None:
        raise ValueError(f"the role '{message['role']}' is unknown. Rename it to one of: {', '.join(_ROLES)}")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        message = {**message, "content": "".join(_text(part, "text") for part in content)}
    filled = {key: value for key, value in message.items() if value is not None}
    return {**filled, "role": role, "content": _text(message, "content")}


def _text(row: Mapping[str, Any], column: str) -> str:
    value = row.get(column)
    if isinstance(value, list | dict):
        raise ValueError(f"`{column}` must be text, not a {type(value).__name__}")
    return "" if value is None else str(value)


def _list(row: Mapping[str, Any], column: str) -> list[Any]:
    value = row.get(column) or []
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            raise ValueError(f"`{column}` is text that is not JSON. Make it a list") from None
    if not isinstance(value, list):
        raise ValueError(f"`{column}` must be a list, not a {type(value).__name__}")
    return value
