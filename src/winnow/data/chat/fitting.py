"""Write turns in the form that a chat template takes, and render them.

What the template has no place for is written into the turns' text.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from winnow.data.chat.reasoning import thinking_switches
from winnow.data.chat.render import render_chat
from winnow.data.rows.messages import Message

REFUSALS = (TemplateError, TypeError, ValueError, AttributeError, KeyError, IndexError)

_USUAL_MARKS = ("<think>\n", "\n</think>\n\n")
_HIDDEN = re.compile(r"WinnowHidden([0-9a-f]*)Q")
_QUOTED_ARGUMENTS = re.compile(r'("?)WinnowArguments(WinnowHidden[0-9a-f]*Q)\1')


@dataclass(frozen=True)
class TemplateSupport:
    """TemplateSupport says what a template accepts. By default that is only user and assistant text, in turn."""

    system: bool = False
    tools: bool = False
    arguments: type | None = None  # dict or str
    results: bool = False
    reasoning: str | None = None  # the message's key
    reasoning_needs_calls: bool = False  # the key is read only in a turn with calls
    reasoning_marks: tuple[str, str] | None = None  # the model's, for reasoning that has to go into the text
    empty_reasoning: str = ""  # what the template puts where that reasoning belongs
    needs_thinking_on: bool = False

    # These are assumed until a row shows otherwise.
    text_with_reasoning: bool = True  # in a turn with calls
    broken_arguments: bool = True  # text that is no JSON object
    any_text: bool = True  # it neither cuts nor refuses an assistant's text for the tags in it


def hidden(text: str) -> str:
    """Return the text as letters and digits, which a template leaves alone. `render_turns` changes them back."""
    return f"WinnowHidden{text.encode(errors='surrogatepass').hex()}Q"


NO_TEXT = hidden("")  # for templates that refuse an empty turn


def render_turns(
    tokenizer: PreTrainedTokenizerBase,
    support: TemplateSupport,
    turns: Sequence[Message],
    tools: Sequence[Any] = (),
    **options: Any,
) -> str:
    """Return the conversation's text. A template that refuses it raises one of `REFUSALS`."""
    fitted = _fitted(turns, tools, support)
    if tokenizer.chat_template:
        switches = thinking_switches(True) if support.needs_thinking_on else {}
        text = render_chat(tokenizer, fitted, tools if support.tools else (), **switches | options)
    else:
        text = "\n\n".join(filter(None, (turn["content"] for turn in fitted)))
    if "WinnowHidden" not in text:
        return text
    if support.empty_reasoning and support.reasoning_marks:
        opening = _hidden_inside_spaces(support.reasoning_marks[0])
        text = text.replace(support.empty_reasoning + opening, opening)
    if "WinnowArguments" in text:
        text = _QUOTED_ARGUMENTS.sub(r"\2", text)
    return _HIDDEN.sub(lambda match: bytes.fromhex(match[1]).decode(errors="surrogatepass"), text)


def try_turns(
    tokenizer: PreTrainedTokenizerBase,
    support: TemplateSupport,
    turns: Sequence[Message],
    tools: Sequence[Any] = (),
    **options: Any,
) -> str:
    """Return the conversation's text, which is empty if the template refuses it."""
    try:
        return render_turns(tokenizer, support, turns, tools, **options)
    except REFUSALS:
        return ""


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _fitted(messages: Sequence[Message], tools: Sequence[Any], support: TemplateSupport) -> list[Message]:
    if tools and not support.tools:
        offer = {"role": "system", "content": as_json(list(tools))}
        messages = [offer, *messages]
    turns: list[Message] = []
    for message in messages:
        turn = _fitted_turn(message, support)
        # Many templates insist that roles alternate.
        if turns and turns[-1]["role"] == turn["role"] != "tool" and len(turns[-1]) == len(turn) == 2:
            turns[-1] = turn | {"content": f"{turns[-1]['content']}\n\n{turn['content']}"}
        else:
            turns.append(turn)
    return turns


def _fitted_turn(message: Message, support: TemplateSupport) -> Message:
    turn = dict(message)
    reasoning, calls = turn.pop("reasoning", ""), turn.pop("tool_calls", None)
    if not {"system": support.system, "tool": support.results}.get(turn["role"], True):
        turn = {"role": "user", "content": turn["content"]}
    if turn["role"] == "assistant" and not support.any_text:
        turn["content"], reasoning = _hidden_inside_spaces(turn["content"]), _hidden_inside_spaces(reasoning)
    if calls and support.arguments is None:
        turn["content"] = joined(turn["content"], as_json([call["function"] for call in calls]))
    elif calls:
        turn["tool_calls"] = [call | {"function": _fitted_function(call["function"], support)} for call in calls]
        if reasoning and not support.text_with_reasoning:
            reasoning, turn["content"] = joined(reasoning, turn["content"]), ""
    if reasoning and support.reasoning and ("tool_calls" in turn or not support.reasoning_needs_calls):
        turn[support.reasoning] = reasoning
    elif reasoning:
        # Hidden, since some templates cut away whatever stands between such marks.
        opening, closing = map(_hidden_inside_spaces, support.reasoning_marks or _USUAL_MARKS)
        turn["content"] = f"{opening}{reasoning}{closing}{turn['content']}"
    return turn


def _fitted_function(function: dict[str, Any], support: TemplateSupport) -> dict[str, Any]:
    arguments = function["arguments"]
    if isinstance(arguments, str):
        if support.broken_arguments:  # the model wrote them without the quotes that `tojson` adds
            return function | {"arguments": f"WinnowArguments{hidden(arguments)}"}
        arguments = {"arguments": arguments}
    return function | {"arguments": arguments if support.arguments is dict else as_json(arguments)}


def _hidden_inside_spaces(text: str) -> str:
    """Hide the text but for the whitespace at its ends, which the template may want to trim."""
    return text.replace(core, hidden(core), 1) if (core := text.strip()) and core != NO_TEXT else text
