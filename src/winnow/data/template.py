"""Fit a conversation to the model's chat template.

Templates differ in what they take, and drop the rest without a word. So each is tried on small conversations first.
What it has no place for is written into the messages' text.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from winnow.data.answer_spans import answer_spans
from winnow.data.kinds import Span
from winnow.data.messages import Message, conversation
from winnow.data.render import render_chat
from winnow.data.rows import Example
from winnow.data.tools import tool_definition
from winnow.data.values import RowFault, strings
from winnow.errors import first_line

_REFUSALS = (TemplateError, TypeError, ValueError, AttributeError, KeyError, IndexError)
_THINK_END = "\0end of thinking\0"  # some templates cut away all that stands before </think>

_QUESTION = {"role": "user", "content": "Ask"}
_ANSWER = {"role": "assistant", "content": "Answer"}
_TOOL = tool_definition({"name": "probe", "description": "MarkTool", "parameters": {"key": {"description": "Any"}}})
_CALL = {"role": "assistant", "tool_calls": [{"name": "probe", "arguments": {"key": "MarkCall"}}]}
_CALLING = conversation([_QUESTION, _CALL, {"role": "tool", "content": "MarkResult"}, _ANSWER])


@dataclass(frozen=True)
class TemplateSupport:
    """TemplateSupport says what a template accepts. By default that is only user and assistant text, in turn."""

    system: bool = False
    tools: bool = False
    arguments: type | None = None  # dict or str
    results: bool = False
    reasoning: str | None = None  # the message's key


@dataclass(frozen=True)
class Rendered:
    text: str
    is_templated: bool = False  # and so holds its special tokens
    preamble: int = 0  # characters before the first turn that is not the system's
    warnings: tuple[str, ...] = ()
    support: TemplateSupport | None = None  # what a conversation was fitted to


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def render(self, example: Example) -> Rendered:
        if not example.messages:
            return Rendered(example.text)
        if not self._tokenizer.chat_template:
            text = self._text(example.messages, example.tools, support := TemplateSupport(system=True, results=True))
            return Rendered(text, preamble=_preamble(example, text), support=support)
        support = self._support
        try:
            text = self._text(example.messages, example.tools, self._support)
            warnings = (
                ()
                if _is_text_alone(example)
                else _inlined(example, self._support) + _dropped(example, text, self._support)
            )
        except _REFUSALS:
            text, support = self._plain_text(example), TemplateSupport()
            warnings = ("The chat template refuses some rows as they are, so they go in as user and assistant text",)
        return Rendered(text, True, _preamble(example, text), warnings, support)

    def answer_spans(self, example: Example, rendered: Rendered) -> list[Span] | None:
        """Return what the model would generate of a rendered conversation, or None if that can't be told."""
        support = rendered.support or TemplateSupport()

        def render(messages: Sequence[Message], **options: Any) -> str:
            return self._tried(messages, support, example.tools, **options)

        return answer_spans(example.messages, render, rendered.text, support.arguments is not None)

    def _plain_text(self, example: Example) -> str:
        try:
            return self._text(example.messages, example.tools, TemplateSupport())
        except _REFUSALS as error:
            raise RowFault(f"the chat template refuses this row ({first_line(error)}). Mend or remove it") from error

    def _text(self, messages: Sequence[Message], tools: Sequence[Any], support: TemplateSupport, **options: Any) -> str:
        turns = _fitted(messages, tools, support)
        if self._tokenizer.chat_template:
            text = render_chat(self._tokenizer, turns, tools if support.tools else (), **options)
        else:
            text = "\n\n".join(filter(None, (turn["content"] for turn in turns)))
        return text.replace(_THINK_END, "</think>")

    def _tried(
        self, messages: Sequence[Message], support: TemplateSupport, tools: Sequence[Any] = (), **options: Any
    ) -> str:
        try:
            return self._text(messages, tools, support, **options)
        except _REFUSALS:
            return ""

    @cached_property
    def _support(self) -> TemplateSupport:
        system = [{"role": "system", "content": "MarkSystem"}, _QUESTION, _ANSWER]
        support = TemplateSupport(system="MarkSystem" in self._tried(system, TemplateSupport(system=True)))
        # Mistral's templates offer the tools in the last turn of the user's alone.
        support = replace(support, tools="MarkTool" in self._tried([_QUESTION], replace(support, tools=True), [_TOOL]))
        for kind in (dict, str):
            text = self._tried(_CALLING, replace(support, arguments=kind, results=True), [_TOOL])
            # Given the wrong kind, a template may print Python's form of a dict, or quote the JSON twice.
            if "MarkCall" in text and not re.search(r"""'key': '|\\"key""", text):
                support = replace(support, arguments=kind)
                break
        support = replace(
            support, results="MarkResult" in self._tried(_CALLING, replace(support, results=True), [_TOOL])
        )
        thinking = [_QUESTION, _ANSWER | {"reasoning": "MarkThought"}]
        forms = (replace(support, reasoning=key) for key in ("reasoning_content", "reasoning", "thinking"))
        return next((form for form in forms if "MarkThought" in self._tried(thinking, form)), support)


def _fitted(messages: Sequence[Message], tools: Sequence[Any], support: TemplateSupport) -> list[Message]:
    if tools and not support.tools:
        offer = {"role": "system", "content": _json(list(tools))}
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
    if not {"system": support.system, "tool": support.results}.get(turn["role"], True):
        turn = {"role": "user", "content": turn["content"]}
    if (calls := turn.pop("tool_calls", None)) and support.arguments is None:
        turn["content"] = "\n\n".join(filter(None, (turn["content"], _json([call["function"] for call in calls]))))
    elif calls:
        turn["tool_calls"] = calls if support.arguments is dict else list(map(_with_json_arguments, calls))
    if (reasoning := turn.pop("reasoning", None)) and support.reasoning:
        turn[support.reasoning] = reasoning
    elif reasoning:
        turn["content"] = f"<think>\n{reasoning}\n{_THINK_END}\n\n{turn['content']}"
    return turn


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _is_text_alone(example: Example) -> bool:
    return not example.tools and all(
        len(turn) == 2 and turn["role"] in ("user", "assistant") for turn in example.messages
    )


def _inlined(example: Example, support: TemplateSupport) -> tuple[str, ...]:
    present = {key for message in example.messages for key in (*message, message["role"])}
    kinds = {
        "system prompts": "system" in present and not support.system,
        "tool definitions": bool(example.tools) and not support.tools,
        "tool calls": "tool_calls" in present and not support.arguments,
        "tool results": "tool" in present and not support.results,
        "reasoning": "reasoning" in present and not support.reasoning,
    }
    return tuple(f"The chat template drops {kind}, so Winnow writes that as text" for kind in kinds if kinds[kind])


def _dropped(example: Example, text: str, support: TemplateSupport) -> tuple[str, ...]:
    """Return warnings for what the template keeps in some turns only. The model won't see that in use either."""
    thoughts = [message["reasoning"] for message in example.messages if "reasoning" in message]
    calls = [call["function"] for message in example.messages for call in message.get("tool_calls", ())]
    # Only letters and digits, which no template escapes.
    words = (word for call in calls for word in re.findall(r"[A-Za-z0-9]{4,}", " ".join(strings(call))[:200]))
    kinds = {
        "the reasoning of some turns": support.reasoning is not None
        and any(thought[:80] not in text for thought in thoughts),
        "some tool calls": support.arguments is not None and any(word not in text for word in words),
    }
    return tuple(f"The chat template drops {kind}, which calibration never sees" for kind in kinds if kinds[kind])


def _preamble(example: Example, text: str) -> int:
    first = next((message["content"] for message in example.messages if message["role"] != "system"), "")
    return max(0, text.find(first.strip()[:200]))
