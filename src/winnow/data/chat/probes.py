"""Learn what a chat template takes, by trying it on small conversations. Templates drop the rest without a word."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

from transformers import PreTrainedTokenizerBase

from winnow.data.chat.fitting import TemplateSupport, try_turns
from winnow.data.chat.reasoning import REASONING_MARKS
from winnow.data.rows.messages import conversation
from winnow.data.rows.tools import tool_definition

ANY_TOOL = tool_definition({"name": "probe", "description": "MarkTool", "parameters": {"key": {"description": "Any"}}})

_Render = Callable[..., str]  # `try_turns` with its tokenizer

_QUESTION = {"role": "user", "content": "Ask"}
_ANSWER = {"role": "assistant", "content": "MarkAnswer"}
_CALL = {"role": "assistant", "tool_calls": [{"name": "probe", "arguments": {"key": "MarkCall"}}]}
_CALLING = conversation([_QUESTION, _CALL, {"role": "tool", "content": "MarkResult"}, _ANSWER])
_THOUGHT = {"reasoning": "MarkThought"}
_THOUGHT_AS_PART = {"content": [{"type": "thinking", "thinking": "MarkThought"}, {"type": "text", "text": "Answer"}]}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def template_support(tokenizer: PreTrainedTokenizerBase) -> TemplateSupport:
    if not tokenizer.chat_template:
        return TemplateSupport(system=True, results=True)
    render = partial(try_turns, tokenizer)
    system = [{"role": "system", "content": "MarkSystem"}, _QUESTION, _ANSWER]
    support = TemplateSupport(system="MarkSystem" in render(TemplateSupport(system=True), system))
    # Mistral's templates offer the tools in the last turn of the user's alone.
    support = replace(support, tools="MarkTool" in render(replace(support, tools=True), [_QUESTION], [ANY_TOOL]))
    for kind in (dict, str):
        text = render(replace(support, arguments=kind, results=True), _CALLING, [ANY_TOOL])
        # Given the wrong kind, a template may print Python's form of a dict, or quote the JSON twice.
        if "MarkCall" in text and not re.search(r"""'key': '|\\"key""", text):
            support = replace(support, arguments=kind)
            break
    support = replace(support, results="MarkResult" in render(replace(support, results=True), _CALLING, [ANY_TOOL]))
    return _with_reasoning_key(render, support) or _with_reasoning_marks(
        render, replace(support, needs_thinking_on=True)
    )


def _with_reasoning_key(render: _Render, support: TemplateSupport) -> TemplateSupport | None:
    for is_on, key in product((False, True), _REASONING_KEYS):
        form = replace(support, reasoning=key, needs_thinking_on=is_on)
        if "MarkThought" in render(form, [_QUESTION, _ANSWER | _THOUGHT]):
            return form
    return None


def _with_reasoning_marks(render: _Render, support: TemplateSupport) -> TemplateSupport:
    """Add the marks in which the model reasons before an answer, where the template shows them anywhere."""
    for key in _REASONING_KEYS if support.arguments else ():
        form = replace(support, reasoning=key)
        if "MarkThought" in (text := render(form, [_QUESTION, _CALLING[1] | _THOUGHT], [ANY_TOOL])):
            return replace(form, reasoning_needs_calls=True, reasoning_marks=_marks_around_thought(text))
    if marks := _marks_around_thought(render(support, [_QUESTION, _ANSWER | _THOUGHT_AS_PART])):
        return replace(support, reasoning_marks=marks)
    answered, prompt = render(support, [_QUESTION, _ANSWER]), render(support, [_QUESTION], add_generation_prompt=True)
    for opening, closing in REASONING_MARKS.items():
        if empty := re.search(rf"({re.escape(opening)}\s?)(\s*{re.escape(closing)}\s*)MarkAnswer", answered):
            return replace(support, reasoning_marks=(empty[1], empty[2]), empty_reasoning=empty[1] + empty[2])
        if prompt.rstrip().endswith(opening):
            return replace(support, reasoning_marks=(f"{opening}\n", f"\n{closing}\n\n"))
    return support


def _marks_around_thought(text: str) -> tuple[str, str] | None:
    for opening, closing in REASONING_MARKS.items():
        if found := re.search(rf"({re.escape(opening)}\s*)MarkThought(\s*{re.escape(closing)}\s*)", text):
            return found[1], found[2]
    return None
