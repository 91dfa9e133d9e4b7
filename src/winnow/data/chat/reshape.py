"""The ways to reshape a conversation that a chat template can't take as it is. None of them removes any content."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from winnow.data.chat.fitting import NO_TEXT, TemplateSupport, joined
from winnow.data.rows.messages import Message


@dataclass(frozen=True)
class Shape:
    """A Shape is a conversation's turns, and the form in which the template gets them."""

    turns: tuple[Message, ...]
    support: TemplateSupport
    as_text: frozenset[str] = frozenset()  # the kinds of turn that became the user's text


Reshaping = Callable[[Shape], Shape]

_CALL_KEYS = ("tool_call_id", "name")  # of a result


def _results_after_their_calls(shape: Shape) -> Shape:
    results: dict[str, list[Message]] = {}
    for turn in shape.turns:
        if "tool_call_id" in turn:
            results.setdefault(turn["tool_call_id"], []).append(turn)
    turns: list[Message] = []
    for turn in shape.turns:
        if "tool_call_id" not in turn:
            turns += [turn, *(result for call in turn.get("tool_calls", ()) for result in results.pop(call["id"], ()))]
    return shape if results else replace(shape, turns=tuple(turns))


def _one_call_per_turn(shape: Shape) -> Shape:
    turns: list[Message] = []
    for turn in shape.turns:
        calls = turn.get("tool_calls", ())
        turns.append(turn | {"tool_calls": calls[:1]} if calls else turn)
        turns += ({"role": turn["role"], "content": "", "tool_calls": [call]} for call in calls[1:])
    return shape if len(turns) == len(shape.turns) else _results_after_their_calls(replace(shape, turns=tuple(turns)))


def _further_results_of_the_same_call(shape: Shape) -> Shape:
    turns: list[Message] = []
    for turn in shape.turns:
        before = turns[-1] if turns and turns[-1]["role"] == turn["role"] == "tool" else {}
        turns.append({key: before[key] for key in _CALL_KEYS if key in before} | turn)
    return replace(shape, turns=tuple(turns))


def _as_user_text(shape: Shape, kind: str, numbers: set[int]) -> Shape:
    turns = (
        {key: turn[key] for key in turn if key not in _CALL_KEYS} | {"role": "user"} if number in numbers else turn
        for number, turn in enumerate(shape.turns)
    )
    return Shape(tuple(turns), shape.support, shape.as_text | {kind}) if numbers else shape


def _late_system_turns_as_user_text(shape: Shape) -> Shape:
    roles = [turn["role"] for turn in shape.turns]
    first = next((number for number, role in enumerate(roles) if role != "system"), len(roles))
    late = {number for number in range(first, len(roles)) if roles[number] == "system"}
    return _as_user_text(shape, "system turns after the first", late)


def _results_without_a_call_as_user_text(shape: Shape) -> Shape:
    numbers, follows_calls = set(), False
    for number, turn in enumerate(shape.turns):
        if turn["role"] != "tool":
            follows_calls = "tool_calls" in turn
        elif not follows_calls:
            numbers.add(number)
    return _as_user_text(shape, "tool results that follow no call", numbers)


def _answers_joined_to_the_next(shape: Shape) -> Shape:
    turns: list[Message] = []
    for turn in shape.turns:
        if turns and turns[-1]["role"] == turn["role"] == "assistant" and "tool_calls" not in turns[-1]:
            texts = {key: joined(turns[-1].get(key, ""), turn.get(key, "")) for key in ("content", "reasoning")}
            turns[-1] = turn | {key: text for key, text in texts.items() if text}
        else:
            turns.append(turn)
    return replace(shape, turns=tuple(turns))


def _empty_answers_kept(shape: Shape) -> Shape:
    def is_empty(turn: Message) -> bool:
        return turn["role"] == "assistant" and "tool_calls" not in turn and not turn["content"].strip()

    return replace(shape, turns=tuple(turn | {"content": NO_TEXT} if is_empty(turn) else turn for turn in shape.turns))


def _an_empty_question_first(shape: Shape) -> Shape:
    turns = list(shape.turns)
    first = next((number for number, turn in enumerate(turns) if turn["role"] != "system"), None)
    if first is not None and turns[first]["role"] != "user":
        turns.insert(first, {"role": "user", "content": NO_TEXT})
    return replace(shape, turns=tuple(turns))


def _an_empty_answer_between_a_call_and_a_question(shape: Shape) -> Shape:
    turns: list[Message] = []
    for turn in shape.turns:
        if turn["role"] == "user" and turns and (turns[-1]["role"] == "tool" or "tool_calls" in turns[-1]):
            turns.append({"role": "assistant", "content": NO_TEXT})
        turns.append(turn)
    return replace(shape, turns=tuple(turns))


def _alternating_roles(shape: Shape) -> Shape:
    """Apply three reshapings at once, since one alone can put a row out of turn that the template accepted."""
    return _an_empty_answer_between_a_call_and_a_question(_an_empty_question_first(_answers_joined_to_the_next(shape)))


def _without(**support: Any) -> Reshaping:
    return lambda shape: replace(shape, support=replace(shape.support, **support))


def _where(is_concerned: Callable[[Message], Any], reshaping: Reshaping) -> Reshaping:
    return lambda shape: reshaping(shape) if any(map(is_concerned, shape.turns)) else shape


def _has_broken_arguments(turn: Message) -> bool:
    return any(isinstance(call["function"]["arguments"], str) for call in turn.get("tool_calls", ()))


def _has_all_parts(turn: Message) -> bool:
    return all(turn.get(key) for key in ("reasoning", "content", "tool_calls"))


# From the least change to the most. The last five give up the template's form for one kind of content.
RESHAPINGS: tuple[Reshaping, ...] = (
    _further_results_of_the_same_call,
    _results_after_their_calls,
    _one_call_per_turn,
    _where(_has_broken_arguments, _without(broken_arguments=False)),
    _late_system_turns_as_user_text,
    _results_without_a_call_as_user_text,
    _answers_joined_to_the_next,
    _where(_has_all_parts, _without(text_with_reasoning=False)),
    _an_empty_question_first,
    _an_empty_answer_between_a_call_and_a_question,
    _alternating_roles,
    _empty_answers_kept,
    _without(any_text=False),
    _without(tools=False),
    _where(lambda turn: turn["role"] == "system", _without(system=False)),
    _where(lambda turn: "reasoning" in turn, _without(reasoning=None)),
    _where(lambda turn: turn["role"] == "tool", _without(results=False)),
    _where(lambda turn: "tool_calls" in turn, _without(arguments=None)),
)
