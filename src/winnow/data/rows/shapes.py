"""Recognise a dataset row by its shape, as plain text or a conversation."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from winnow.data.rows.cells import as_turns, is_message, structured
from winnow.data.rows.columns import EXAMPLE, EXTRAS, SHAPES, column_key
from winnow.data.rows.messages import LEFT_OUT, Message, conversation, is_plain
from winnow.data.rows.options import Options, option_columns
from winnow.data.rows.tools import tool_definition
from winnow.data.rows.values import MOST_COLUMNS, TOO_WIDE, RowFault, as_list, as_text, is_blank, strings
from winnow.store.files import fingerprint

Row = Mapping[str, Any]
Columns = Mapping[str, str]  # a part, such as `prompt` -> the column that plays it

_LISTS = ("messages", "history", "tools", "calls", "choices")  # parts that are never plain text
_TURNS = ("text", "prompt", "response")  # parts that are text or messages


class UnknownShape(RowFault):
    pass


class HalfExchange(RowFault):
    """A row lacks its prompt or its response. That is common in exported tables, so it is always skipped."""


@dataclass(frozen=True)
class Example:
    """An Example is plain `text`, or `messages` with the tools that they may call."""

    text: str = ""
    messages: tuple[Message, ...] = ()
    tools: tuple[Any, ...] = ()

    @property
    def content(self) -> str:
        """Return all the example's text, with its reasoning and tool calls."""
        return self.text or "\n\n".join(filter(None, (text for message in self.messages for text in _texts(message))))

    @property
    def digest(self) -> str:
        # Stored samples name their rows by digests that know nothing of what was left out.
        messages = tuple({key: turn[key] for key in turn if key != LEFT_OUT} for turn in self.messages)
        return fingerprint(self.text, messages, self.tools)


def _texts(message: Message) -> tuple[str, ...]:
    calls = (text for call in message.get("tool_calls", ()) for text in strings(call["function"]))
    return message.get("reasoning", ""), message["content"], *calls


def recognise(row: Row, named: Columns | None = None) -> Example:
    """Return the row as an example. `named` is the user's choice of which column plays which part."""
    return read_row(row, named)[0]


def read_row(row: Row, named: Columns | None = None) -> tuple[Example, list[str]]:
    """Return the row as an example, and the filled columns that had no part in it."""
    if len(row) > MOST_COLUMNS:
        raise RowFault(TOO_WIDE)
    filled = {name: column_key(name) for name, value in row.items() if not is_blank(value)}
    if not filled:
        return Example(), []
    names = {key: name for name, key in filled.items()}  # of two that differ in letter case, the last
    # Filled columns decide first, since Arrow pads each row with nulls for the columns of other rows.
    chosen = tuple((named or {}).items())
    shape = _shape(tuple(names), chosen) or _shape(tuple(map(column_key, row)), chosen)
    if shape is None:
        raise UnknownShape(_unknown(row, named))
    parts = {part: row[names[column]] for part, column in shape.items() if column in names}
    labels = option_columns(tuple(key for key in map(column_key, row) if key not in shape.values()))
    if labels and "prompt" in shape and "choices" not in parts:
        cells = {column: row[names[column]] for column in labels if column in names}
        if options := Options.of_columns(labels, cells, parts.get("response")):
            parts["choices"] = options
    is_by_column = isinstance(parts.get("choices"), Options)
    example = _example(parts, shape, is_literal="text" in (named or {}))
    read = {names.get(column) for part, column in shape.items() if part not in parts}
    read.update(map(names.get, labels) if is_by_column and "choices" not in parts else ())
    return example, [name for name in filled if name not in read]


def _example(parts: dict[str, Any], shape: Columns, is_literal: bool) -> Example:
    """Return the example that the parts make, and remove from `parts` those that it holds."""
    for part, value in parts.items():
        if part in _LISTS:
            parts[part] = structured(value)
        elif part in _TURNS and not is_literal:
            parts[part] = as_turns(value, shape[part])
    if "text" in shape and not _are_messages(parts.get("text")):
        return Example(text=as_text(parts.pop("text", None), shape["text"]))
    if "prompt" in shape and "response" in shape and not ("response" in parts and {"prompt", "input"} & parts.keys()):
        raise HalfExchange("no prompt or no response")
    if "messages" in shape or "text" in shape:
        main = "text" if "text" in shape else "messages"
        turns = as_list(parts.pop(main, None), shape[main])
        messages = conversation(turns)
        if messages and messages[-1]["role"] == "user" and isinstance(parts.get("response"), str):
            messages += conversation([_turn("assistant", parts.pop("response"))])
        elif messages and messages[-1]["role"] != "assistant" and _are_messages(parts.get("response")):
            messages = conversation([*turns, *parts.pop("response")])
    elif parts.keys() - {"input"} == {"prompt", "response"} and all(map(is_plain, parts.values())):  # most rows are
        prompt = "\n\n".join(parts.pop(part) for part in ("prompt", "input") if part in parts)
        return Example(messages=(_turn("user", prompt), _turn("assistant", parts.pop("response"))))
    else:
        messages = conversation(_exchange(parts, shape))
    if "system" in parts and messages and messages[0]["role"] != "system":
        messages = ({"role": "system", "content": as_text(parts.pop("system"), shape["system"])}, *messages)
    return Example(messages=messages, tools=tuple(map(tool_definition, as_list(parts.pop("tools", None), "tools"))))


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_message, value))


def has_shape(names: Iterable[str], named: Columns) -> bool:
    present = tuple(map(column_key, names))
    return bool(_shape(present, tuple(named.items())) or _shape(present, ()))


def lacking(row: Row, named: Columns) -> list[str]:
    """Return the named columns that the row can't be read without, and doesn't have."""
    return sorted({column for part, column in named.items() if part not in EXTRAS} - set(map(column_key, row)))


@lru_cache(256)
def _shape(present: tuple[str, ...], named: tuple[tuple[str, str], ...]) -> Columns | None:
    chosen = dict(named)
    if main := [column for part, column in named if part not in EXTRAS]:
        return chosen if all(column in present for column in main) else None
    # Naming only extras, such as `system`, leaves the rest to be recognised.
    for usual in SHAPES:
        shape = usual | chosen
        if all(shape[part] in present for part in usual):
            free = [column for column in present if column not in shape.values()]
            return {part: name for part, names in EXTRAS.items() for name in names[::-1] if name in free} | shape
    return None


def misnamed(column: str, names: Iterable[str]) -> str:
    return f"`columns` names '{column}', and the row's columns are {_listed(names)}. Name one of those"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"'{name[:60]}'" for name in list(names)[:30])


def _unknown(row: Row, named: Columns | None) -> str:
    if named and (absent := lacking(row, named)):
        return misnamed(absent[0], row)
    return (
        f"its columns ({_listed(row)}) match no known shape. Say which is which with --config {EXAMPLE}, or with "
        "`text` or `messages` in place of those two. A table needs a line that names its columns"
    )


def _exchange(parts: dict[str, Any], shape: Columns) -> Iterator[Any]:
    def text(part: str) -> str:
        value = parts.pop(part, None)
        passages = value if part == "context" and isinstance(value, list) else [value]
        return "\n\n".join(as_text(passage, shape.get(part, part)) for passage in passages)

    for pair in as_list(parts.pop("history", None), "history"):
        if not isinstance(pair, dict) and not (isinstance(pair, list) and len(pair) == 2):
            raise RowFault("`history` must be a list of [question, answer] pairs, or of messages")
        yield from [pair] if isinstance(pair, dict) else map(_turn, ("user", "assistant"), pair)
    choices, answer = parts.get("choices"), parts.get("response")
    options = choices if isinstance(choices, Options) else Options.of_cell(choices)
    if isinstance(parts.get("prompt"), list):
        yield from parts.pop("prompt")
    else:
        parts.pop("choices", None)
        yield _turn("user", "\n\n".join(filter(None, [*map(text, ("prompt", "input", "context")), options.lines])))
    if isinstance(answer, list) and all(isinstance(turn, dict) for turn in answer):
        yield from parts.pop("response")
    elif not parts.keys().isdisjoint(("response", "calls", "reasoning")):
        content = options.spelt_out(text("response"), isinstance(answer, int | float))
        yield _turn("assistant", content) | {"reasoning": text("reasoning"), "tool_calls": parts.pop("calls", None)}


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}
