"""Convert a conversation in any of its usual spellings to messages of one form.

Each has `role` and `content`. An assistant's may have `reasoning` and `tool_calls`, and a tool's the `tool_call_id`
and `name` of the call that it answers. A call's arguments are an object, or text where the model wrote no valid one.
"""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from winnow.data.rows.tools import tool_call
from winnow.data.rows.turns import read_turn, results_apart
from winnow.data.rows.values import as_object

Message = dict[str, Any]
LEFT_OUT = "left_out"  # the key under which a message names what could not be read of it, such as images

_Unanswered = list[tuple[Any, dict[str, Any]]]  # the source's id, and the call


def conversation(turns: Iterable[Any]) -> tuple[Message, ...]:
    messages: list[Message] = []
    latest: _Unanswered = []
    earlier: dict[str, dict[str, Any]] = {}  # the calls before those that are still unanswered, by the source's id
    call_count = 0
    for given in chain.from_iterable(map(results_apart, turns)):
        turn = read_turn(given)
        message: Message = {"role": turn.role, "content": turn.content}
        if turn.reasoning:
            message["reasoning"] = turn.reasoning
        if turn.calls:
            if not (messages and "tool_calls" in messages[-1]):  # some logs give each parallel call a turn
                earlier |= {call_id: call for call_id, call in latest if isinstance(call_id, str)}
                latest = []
            calls = message["tool_calls"] = [tool_call(raw, call_count + n) for n, raw in enumerate(turn.calls, 1)]
            latest += zip((as_object(raw, "tool_calls").get("id") for raw in turn.calls), calls, strict=True)
            call_count += len(calls)
        if turn.role == "tool" and (call := _take_call(given, latest, earlier)):
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        if turn.left_out:
            message[LEFT_OUT] = turn.left_out
        messages.append(message)
    return tuple(messages)


def is_plain(text: Any) -> bool:
    """Return whether `conversation` would leave the text as it is."""
    return isinstance(text, str) and "<think>" not in text


def _take_call(
    result: Mapping[str, Any], latest: _Unanswered, earlier: dict[str, dict[str, Any]]
) -> dict[str, Any] | None:
    """Remove and return the call that a result answers: by its id, or else by its tool's name, or else the first."""
    call_id = result.get("tool_call_id")
    if call_id is not None:
        for place, (other, _) in enumerate(latest):
            if other == call_id:
                return latest.pop(place)[1]
    if isinstance(call_id, str) and call_id in earlier:
        return earlier.pop(call_id)
    by_name = (place for place, (_, call) in enumerate(latest) if call["function"]["name"] == result["name"])
    return latest.pop(next(by_name, 0) if "name" in result else 0)[1] if latest else None
