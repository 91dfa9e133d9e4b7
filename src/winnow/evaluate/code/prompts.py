"""Prepare a benchmark for one model: the prompts, the stop strings, the token cap, and the record of each answer.

Prompts and stop strings are those of evalplus 0.3.1. Scores compare only if these match it exactly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from winnow.data.chat.reasoning import knows_reasoning, open_mark, thinking_switches
from winnow.data.chat.render import render_chat
from winnow.data.rows.messages import Message
from winnow.errors import WinnowError
from winnow.evaluate.code.benchmarks import EVALPLUS_CAP, Form, GenerationOptions, Task
from winnow.evaluate.servers.client import cut_at_stops
from winnow.evaluate.servers.secrets import public_command
from winnow.store.files import fingerprint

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


_CHAT_CAP = 4096  # a free answer explains itself
_THINKING_CAP = 16384  # the REAP paper's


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


@dataclass(frozen=True)
class Question:
    task: Task
    sample: int
    text: str
    ids: list[int]
    seed: int  # per question, so that no answer depends on the other tasks

    @property
    def key(self) -> str:
        return answer_key({"task_id": self.task["task_id"], "sample": self.sample})


def answer_key(answer: dict[str, Any]) -> str:
    return f"{answer['task_id']} {answer['sample']}"


class PromptSet:
    """A PromptSet holds a benchmark's questions in one model's prompt format, with their stops and token cap."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        benchmark: str,
        tasks: Sequence[Task],
        options: GenerationOptions,
        context_length: int | None = None,
        foreign_form: Form | None = None,
    ) -> None:
        """With `foreign_form`, the tokenizer is not the model's. It then only estimates lengths, and no id is sent."""
        self.tokenizer, self.options, self.sends_ids = tokenizer, options, not foreign_form
        own: Form = ("prefill" if options.prefills else "chat") if tokenizer.chat_template else "base"
        self.form = foreign_form or own
        self.stops = stop_strings(self.form, benchmark)
        self.thinks = self.form == "chat" and self._will_think()
        self.questions = [question for task in tasks for question in self._questions(task)]
        usual = _THINKING_CAP if self.thinks else _CHAT_CAP if self.form == "chat" else EVALPLUS_CAP
        self.max_new_tokens = options.max_new_tokens or usual
        if context_length:
            longest = max(len(question.ids) for question in self.questions)
            if longest >= context_length:
                raise WinnowError(
                    f"benchmarks: a prompt of {benchmark} has {longest} tokens, and the model's context holds "
                    f"{context_length}. Leave out that benchmark or that model."
                )
            self.max_new_tokens = min(self.max_new_tokens, context_length - longest)

    def record(self, question: Question, text: str, new_tokens: int | None, hit_cap: bool) -> dict[str, Any]:
        """Return an answer's record. For a base model, `code` begins with the task's text, which it continued."""
        is_cut_off = hit_cap and not any(stop in text for stop in self.stops)
        text = cut_at_stops(text, self.stops)
        if self.form == "base":
            text = task_text(question.task["prompt"]) + text
        elif is_cut_off:
            text = open_mark(question.text) + text  # or a draft in unfinished reasoning would pass for the answer
        return {
            "task_id": question.task["task_id"],
            "sample": question.sample,
            "code": text,
            "new_tokens": new_tokens,
            "cut_off": is_cut_off,
            "settings": {
                "prompt": self.form,
                "thinking": self.thinks,
                "max_new_tokens": self.max_new_tokens,
                "temperature": self.options.temperature,
                "top_p": self.options.top_p,
                "samples": self.options.samples,
                "server_command": self.options.server_command and public_command(self.options.server_command),
                "seed": self.options.seed if self.options.temperature else None,
            },
        }

    def _will_think(self) -> bool:
        """Return whether the model will reason first. Some models can't, and some always do."""
        if not self.sends_ids:
            return self.options.thinking
        on, off = (prompt_text(self.tokenizer, "", "chat", thinking) for thinking in (True, False))
        return self.options.thinking if on != off else knows_reasoning(self.tokenizer.get_chat_template())

    def _questions(self, task: Task) -> list[Question]:
        options = self.options
        text = prompt_text(self.tokenizer, task["prompt"], self.form if self.sends_ids else "base", options.thinking)
        ids = self.tokenizer.encode(text, add_special_tokens=self.form == "base")
        seeds = (int(fingerprint(options.seed, task["task_id"], n), 16) % 2**31 for n in range(options.samples))
        return [Question(task, sample, text, ids, seed) for sample, seed in enumerate(seeds)]
