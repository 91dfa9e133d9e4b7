"""Prepare a benchmark for one model: the prompts, the token cap, and the record of each answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from winnow.data.chat.reasoning import knows_reasoning, open_mark
from winnow.errors import WinnowError
from winnow.evaluate.benchmarks import Task
from winnow.evaluate.inference.server_secrets import public_command
from winnow.evaluate.inference.stops import cut_at_stops
from winnow.evaluate.options import EVALPLUS_CAP, GenerationOptions
from winnow.evaluate.prompts import Form, prompt_text, stop_strings, task_text
from winnow.store.files import fingerprint

_CHAT_CAP = 4096  # a free answer explains itself
_THINKING_CAP = 16384  # the REAP paper's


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
    ) -> None:
        self.tokenizer, self.options = tokenizer, options
        self.form: Form = ("prefill" if options.prefills else "chat") if tokenizer.chat_template else "base"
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
        on, off = (prompt_text(self.tokenizer, "", "chat", thinking) for thinking in (True, False))
        return self.options.thinking if on != off else knows_reasoning(self.tokenizer.get_chat_template())

    def _questions(self, task: Task) -> list[Question]:
        options = self.options
        text = prompt_text(self.tokenizer, task["prompt"], self.form, options.thinking)
        ids = self.tokenizer.encode(text, add_special_tokens=self.form == "base")
        seeds = (int(fingerprint(options.seed, task["task_id"], n), 16) % 2**31 for n in range(options.samples))
        return [Question(task, sample, text, ids, seed) for sample, seed in enumerate(seeds)]
