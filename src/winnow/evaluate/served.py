"""A model's raw answers, from a server."""

from collections.abc import Iterator, Sequence
from typing import Any

from winnow.evaluate.exam import Exam, Question
from winnow.evaluate.prompts import chat_messages
from winnow.evaluate.reasoning import thinking_switches, with_reasoning
from winnow.evaluate.server import Server
from winnow.progress import progress


def request_answers(
    server: Server, exam: Exam, questions: Sequence[Question], description: str = "generate"
) -> Iterator[dict[str, Any]]:
    """As they come."""
    route = "completions" if exam.form == "base" else "chat/completions"
    with progress(description, len(questions)) as bar:
        for index, reply in server.post_all(route, [_body(exam, question) for question in questions]):
            choice, new_tokens = reply["choices"][0], (reply.get("usage") or {}).get("completion_tokens")
            bar.update()
            yield exam.record(questions[index], _text(choice), new_tokens, choice.get("finish_reason") == "length")


def _body(exam: Exam, question: Question) -> dict[str, Any]:
    settings = exam.settings
    body: dict[str, Any] = {"max_tokens": exam.max_new_tokens, "temperature": settings.temperature}
    if settings.temperature:
        body |= {"top_p": settings.top_p, "seed": question.seed}
    if exam.form == "base":
        return body | {"prompt": question.text, "stop": exam.stops}
    messages = chat_messages(question.task["prompt"])
    return body | {"messages": messages, "chat_template_kwargs": thinking_switches(settings.thinking)}


def _text(choice: dict[str, Any]) -> str:
    message = choice.get("message") or {"content": choice.get("text")}
    reasoning, answer = message.get("reasoning") or message.get("reasoning_content"), message.get("content") or ""
    return with_reasoning(reasoning, answer) if reasoning else answer
