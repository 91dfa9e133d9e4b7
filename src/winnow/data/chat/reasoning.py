"""Recognise the marks around the reasoning that comes before a model's answer."""

import re
from typing import Any

# The mark that opens it, and the one that closes it.
REASONING_MARKS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
    "<|channel>thought": "<channel|>",
    "Here is my thought process:": "Here is my response:",
}

# gpt-oss's, as a server leaves them when it strips special tokens.
_BARE_OPENING, _BARE_CLOSING = "analysis", "assistantfinal"
_NEXT_MESSAGE = "<|start|>assistant"  # gpt-oss writes its answer as a second one
_CLOSING = re.compile("|".join(map(re.escape, [*REASONING_MARKS.values(), _BARE_CLOSING])))


def final_answer(text: str) -> str:
    """Return the text that follows the reasoning. Reasoning that never ends has no answer."""
    rest = _CLOSING.split(text)[-1]
    if rest == text and text.startswith(_BARE_OPENING):
        return ""
    return rest[: min((rest.index(mark) for mark in REASONING_MARKS if mark in rest), default=None)]


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the reasoning and the answer, from text that has its special tokens. Either may be empty."""
    for opening, closing in REASONING_MARKS.items():
        if text.lstrip().startswith((opening, closing)):
            reasoning, _, answer = text.lstrip().removeprefix(opening).partition(closing)
            return reasoning.removesuffix(_NEXT_MESSAGE).strip(), answer.lstrip()
    return "", text


def knows_reasoning(template: str) -> bool:
    """Return whether a chat template mentions any mark of reasoning."""
    return any(mark in template for pair in REASONING_MARKS.items() for mark in pair)


def has_special_marks(tokenizer: Any) -> bool:
    """Return whether decoding without special tokens would lose a mark of reasoning, as it would for Gemma-4."""

    def survives(mark: str, skip_special_tokens: bool) -> bool:
        ids = tokenizer.encode(mark, add_special_tokens=False)
        return mark in tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    return any(survives(mark, False) and not survives(mark, True) for pair in REASONING_MARKS.items() for mark in pair)


def open_mark(prompt: str) -> str:
    """Return the mark with which the template has already opened the reasoning, or an empty string."""
    return next((mark for mark in REASONING_MARKS if prompt.rstrip().endswith(mark)), "")


def with_reasoning(reasoning: str, answer: str) -> str:
    """Join the reasoning and the answer, which a server has split, into one text."""
    return f"<think>{reasoning}</think>{answer}" if answer else f"<think>{reasoning}"


def thinking_switches(is_on: bool) -> dict[str, bool]:
    """Return the template arguments that turn reasoning on or off. Templates use either name."""
    return {"enable_thinking": is_on, "thinking": is_on}
