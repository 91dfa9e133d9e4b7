"""Render a row in the model's chat template, so that all of its content reaches the text.

Each rendered conversation is checked. One that the template refuses or cuts is reshaped as little as will do, and what
is still missing then is warned of.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial, reduce
from typing import Any

from transformers import PreTrainedTokenizerBase

from winnow.data.chat.answer_spans import answer_spans
from winnow.data.chat.fitting import REFUSALS, TemplateSupport, render_turns, try_turns
from winnow.data.chat.losses import lacks_descriptions, losses
from winnow.data.chat.markers import Rendering, equal_questions, renumbered, with_markers
from winnow.data.chat.probes import ANY_TOOL, template_support
from winnow.data.chat.reshape import RESHAPINGS, Reshaping, Shape
from winnow.data.chat.restore import restored
from winnow.data.kinds import Span
from winnow.data.rows.messages import LEFT_OUT, Message
from winnow.data.rows.shapes import Example
from winnow.data.rows.values import RowFault
from winnow.errors import first_line

_MOST_EXCERPTS, _LONGEST_EXCERPT = 1024, 2000  # that are remembered; characters


@dataclass(frozen=True)
class _Attempt:
    shape: Shape
    rendering: Rendering | Exception  # or the template's refusal
    lost: Sequence[str] = ()

    @property
    def faults(self) -> float:
        return math.inf if isinstance(self.rendering, Exception) else len(self.lost)


@dataclass(frozen=True)
class Rendered:
    text: str
    is_templated: bool = False  # and so holds its special tokens
    preamble: int = 0  # characters before the first turn that is not the system's
    warnings: tuple[str, ...] = ()
    shape: Shape | None = field(default=None, repr=False)  # what a conversation was rendered as
    rendering: Rendering | None = field(default=None, repr=False)


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._remembered_excerpt = lru_cache(_MOST_EXCERPTS)(self._excerpt)

    def render(self, example: Example) -> Rendered:
        if not example.messages:
            return Rendered(example.text)
        turns = tuple({key: turn[key] for key in turn if key != LEFT_OUT} for turn in example.messages)
        support = self._support
        if not any("reasoning" in turn for turn in turns):
            support = self._support_without_thinking
        best = self._best_attempt(Shape(turns, support), example.tools)
        if isinstance(best.rendering, Exception):
            cause = first_line(best.rendering)
            raise RowFault(f"the chat template refuses this row ({cause}). Mend or remove it") from best.rendering
        text, is_templated = best.rendering.text, bool(self._tokenizer.chat_template)
        unread = (kind for message in example.messages for kind in message.get(LEFT_OUT, ()))
        warnings = [f"Winnow can't read {kind}, which calibration never sees" for kind in unread]
        warnings += _template_warnings(best, example.tools, text) if is_templated else []
        unique = tuple(dict.fromkeys(warnings))
        return Rendered(text, is_templated, _preamble(example, text), unique, best.shape, best.rendering)

    def answer_spans(self, example: Example, rendered: Rendered) -> list[Span] | None:
        """Return what the model would generate of a rendered conversation, or None if that can't be told."""
        if not (rendered.shape and rendered.rendering and rendered.rendering.places):
            return None
        support = rendered.shape.support

        def excerpt(turns: Sequence[Message], **options: Any) -> Rendering:
            given = json.dumps([turns, _tools_for(turns, example.tools)], default=str)
            render = self._remembered_excerpt if len(given) <= _LONGEST_EXCERPT else self._excerpt
            return render(given, support, **options)

        return answer_spans(rendered.shape.turns, rendered.rendering, excerpt, support.arguments is not None)

    @cached_property
    def _support(self) -> TemplateSupport:
        return template_support(self._tokenizer)

    @cached_property
    def _support_without_thinking(self) -> TemplateSupport:
        return replace(self._support, needs_thinking_on=False)

    def _excerpt(self, turns_and_tools: str, support: TemplateSupport, **options: Any) -> Rendering:
        return Rendering.of(try_turns(self._tokenizer, support, *json.loads(turns_and_tools), **options))

    def _best_attempt(self, given: Shape, tools: Sequence[Any]) -> _Attempt:
        """Add reshapings until nothing is lost, and then take back each that turns out to be needless.

        One that changes nothing by itself is kept at first, since a template may refuse a row for several reasons.
        """
        best = self._attempt(given, tools)
        used: list[Reshaping] = []
        for reshaping in RESHAPINGS:
            if not best.faults:
                break
            if (shape := reshaping(best.shape)) != best.shape:
                attempt = self._attempt(shape, tools)
                if attempt.faults <= best.faults:
                    used.append(reshaping)
                    best = attempt
        doubtful = used if best.faults else used[:-1]
        for reshaping in doubtful[::-1]:
            others = [other for other in used if other is not reshaping]
            attempt = self._attempt(reduce(lambda shape, other: other(shape), others, given), tools)
            if attempt.faults <= best.faults:
                used, best = others, attempt
        return best

    def _attempt(self, shape: Shape, tools: Sequence[Any]) -> _Attempt:
        try:
            text = render_turns(self._tokenizer, shape.support, shape.turns, tools)
        except REFUSALS as refusal:
            return _Attempt(shape, refusal)
        equals = equal_questions(shape.turns)
        marked = [with_markers(turn, equals.get(number, number)) for number, turn in enumerate(shape.turns)]
        rendering = Rendering.of(renumbered(try_turns(self._tokenizer, shape.support, marked, tools), equals))
        if rendering.text != text:  # the template reacts to the markers
            rendering = Rendering(text, text, [], {})
        if lost := losses(shape.turns, tools, rendering):
            render = partial(try_turns, self._tokenizer, shape.support)
            rendering = restored(shape.turns, rendering, lambda turns: render(turns, _tools_for(turns, tools)))
            lost = losses(shape.turns, tools, rendering)
        return _Attempt(shape, rendering, lost)


def _tools_for(turns: Sequence[Message], tools: Sequence[Any]) -> Sequence[Any]:
    """Return the tools for a few of a row's turns. They come before a question, so a small one can stand for them."""
    return [ANY_TOOL] if tools and any(turn["role"] == "user" for turn in turns) else tools


def _template_warnings(attempt: _Attempt, tools: Sequence[Any], text: str) -> list[str]:
    turns, support = attempt.shape.turns, attempt.shape.support
    present = {key for turn in turns for key in (*turn, turn["role"])}
    has_reasoning_place = support.reasoning_marks or (support.reasoning and not support.reasoning_needs_calls)
    kinds = {
        "system prompts": "system" in present and not support.system,
        "tool definitions": bool(tools) and not support.tools,
        "tool calls": "tool_calls" in present and not support.arguments,
        "tool results": "tool" in present and not support.results,
        "reasoning": "reasoning" in present and not has_reasoning_place,
    }
    as_text = [*(kind for kind in kinds if kinds[kind]), *sorted(attempt.shape.as_text)]
    lost = [*attempt.lost, *(["details of tool definitions"] if lacks_descriptions(tools, text) else [])]
    return [
        *(f"The chat template drops {kind}, so Winnow writes that as text" for kind in as_text),
        *(f"The chat template drops some {kind}, which calibration never sees" for kind in lost),
    ]


def _preamble(example: Example, text: str) -> int:
    first = next((message["content"] for message in example.messages if message["role"] != "system"), "")
    return max(0, text.find(first.strip()[:200]))
