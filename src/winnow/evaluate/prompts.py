"""Build EvalPlus's prompts and stop strings (evalplus 0.3.1). Scores compare only if these match it exactly."""

from typing import Literal

from transformers import PreTrainedTokenizerBase

from winnow.data.chat.reasoning import thinking_switches
from winnow.data.chat.render import render_chat
from winnow.data.rows.messages import Message

# A base model continues the task. A chat model answers an instruction, freely or with its answer begun for it.
Form = Literal["base", "chat", "prefill"]

_INSTRUCTION = (
    "Please provide a self-contained Python script that solves the following problem in a markdown code block:"
)
_PREFILL = (
    "Below is a Python script with a self-contained function that solves the problem and passes corresponding tests:"
)
_ANSWER_MARK = "<<the answer goes here>>"

_STOPS = ("\nif __name__", "\ndef main(", "\nprint(")
_PREFILL_STOPS = ("\n```\n",)
_FUNCTION_BODY_STOPS = ("\ndef ", "\nclass ", "\nimport ", "\nfrom ", "\nassert ")
_MBPP_STOPS = ('\n"""', "\nassert")


def task_text(prompt: str) -> str:
    return prompt.strip() + "\n"


def chat_messages(prompt: str) -> list[Message]:
    """Return EvalPlus's message for servers, without a system prompt, as in the REAP paper's runs."""
    return [{"role": "user", "content": f"{_INSTRUCTION}\n```python\n{task_text(prompt)}```"}]


def prompt_text(tokenizer: PreTrainedTokenizerBase, prompt: str, form: Form, thinking: bool) -> str:
    if form == "base":
        return task_text(prompt)
    if form == "chat":
        switches = thinking_switches(thinking)
        return render_chat(tokenizer, chat_messages(prompt), (), add_generation_prompt=True, **switches)
    messages = [
        {"role": "user", "content": f"{_INSTRUCTION}\n```\n{task_text(prompt)}```\n"},
        {"role": "assistant", "content": f"{_PREFILL}\n```python\n{_ANSWER_MARK}\n```\n"},
    ]
    return render_chat(tokenizer, messages).rpartition(_ANSWER_MARK)[0]


def stop_strings(form: Form, benchmark: str) -> tuple[str, ...]:
    """Return the strings that end an answer. A free one has none, since its first block of code may be a draft."""
    if form == "base":
        return _STOPS + (_MBPP_STOPS if benchmark == "mbpp" else _FUNCTION_BODY_STOPS)
    return _STOPS + _PREFILL_STOPS if form == "prefill" else ()
