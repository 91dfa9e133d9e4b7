"""A model's raw answers, from a server."""

from collections.abc import Iterator, Sequence
from typing import Any

from winnow.evaluate.prompt_set import PromptSet, Question
from winnow.evaluate.prompts import chat_messages
from winnow.inference.reasoning import thinking_switches, with_reasoning
from winnow.inference.server import Server
from winnow.progress import progress


def request_answers(
    server: Server, prompt_set: PromptSet, questions: Sequence[Question], description: str = "generate"
) -> Iterator[dict[str, Any]]:
    """As they come."""
    route = "completions" if prompt_set.form == "base" else "chat/completions"
    with progress(description, len(questions)) as bar:
        for index, reply in server.post_all(route, [_body(prompt_set, question) for question in questions]):
            choice, new_tokens = reply["choices"][0], (reply.get("usage") or {}).get("completion_tokens")
            bar.update()
            yield prompt_set.record(
                questions[index], _text(choice), new_tokens, choice.get("finish_reason") == "length"
            )


def _body(prompt_set: PromptSet, question: Question) -> dict[str, Any]:
    options = prompt_set.options
    body: dict[str, Any] = {"max_tokens": prompt_set.max_new_tokens, "temperature": options.temperature}
    if options.temperature:
        body |= {"top_p": options.top_p, "seed": question.seed}
    if prompt_set.form == "base":
        return body | {"prompt": question.text, "stop": prompt_set.stops}
    messages = chat_messages(question.task["prompt"])
    return body | {"messages": messages, "chat_template_kwargs": thinking_switches(options.thinking)}


def _text(choice: dict[str, Any]) -> str:
    message = choice.get("message") or {"content": choice.get("text")}
    reasoning, answer = message.get("reasoning") or message.get("reasoning_content"), message.get("content") or ""
    return with_reasoning(reasoning, answer) if reasoning else answer
