"""Get a model's raw answers from a server."""

from collections.abc import Iterator, Sequence
from typing import Any

from winnow.data.chat.reasoning import REASONING_MARKS, has_special_marks, thinking_switches, with_reasoning
from winnow.data.chat.render import servers_append_tokens
from winnow.evaluate.inference.server import Server
from winnow.evaluate.inference.stops import stops_to_send
from winnow.evaluate.prompt_set import PromptSet, Question
from winnow.evaluate.prompts import chat_messages
from winnow.progress import progress


def request_answers(
    server: Server, prompt_set: PromptSet, questions: Sequence[Question], description: str = "generate"
) -> Iterator[dict[str, Any]]:
    """Yield the record of each answer as it arrives."""
    route = "chat/completions" if prompt_set.form == "chat" else "completions"
    common = _common_fields(prompt_set)
    bodies = [common | _question_fields(prompt_set, question) for question in questions]
    with progress(description, len(questions)) as bar:
        for index, reply in server.post_all(route, bodies):
            if reply.get("is_unparsed") and prompt_set.form == "chat":
                reply = _raw_reply(server, prompt_set, questions[index], bodies[index])
            choice = reply["choices"][0]
            text, generated = _text(choice), (reply.get("usage") or {}).get("completion_tokens")
            new_tokens = _tokens_until_stop(prompt_set, text, generated)
            bar.update()
            yield prompt_set.record(questions[index], text, new_tokens, choice.get("finish_reason") == "length")


def _raw_reply(server: Server, prompt_set: PromptSet, question: Question, body: dict[str, Any]) -> dict[str, Any]:
    """Ask llama-server again by the route that parses nothing, as its error has only a part of the answer, or none."""
    added = prompt_set.tokenizer.get_added_vocab()
    marks = [token for token in added if any(token in mark for pair in REASONING_MARKS.items() for mark in pair)]
    sampling = {key: value for key, value in body.items() if key not in ("messages", "chat_template_kwargs")}
    ((_, reply),) = server.post_all("completions", [sampling | {"prompt": question.ids, "preserved_tokens": marks}])
    return reply


def _common_fields(prompt_set: PromptSet) -> dict[str, Any]:
    options = prompt_set.options
    fields: dict[str, Any] = {"max_tokens": prompt_set.max_new_tokens, "temperature": options.temperature}
    if options.temperature:
        fields["top_p"] = options.top_p
    if prompt_set.form != "chat":
        return fields | {"stop": stops_to_send(prompt_set.stops)}  # `PromptSet.record` applies them all
    if has_special_marks(prompt_set.tokenizer):  # without its marks, a draft in the reasoning passes for the answer
        fields["skip_special_tokens"] = False
    return fields | {"chat_template_kwargs": thinking_switches(options.thinking)}


def _question_fields(prompt_set: PromptSet, question: Question) -> dict[str, Any]:
    seed = {"seed": question.seed} if prompt_set.options.temperature else {}
    if prompt_set.form == "base":
        return {"prompt": question.ids if servers_append_tokens(prompt_set.tokenizer) else question.text, **seed}
    if prompt_set.form == "prefill":  # only llama-server gets these, as the tokens that a model in process would read
        return {"prompt": question.ids, **seed}
    return {"messages": chat_messages(question.task["prompt"]), **seed}


def _text(choice: dict[str, Any]) -> str:
    message = choice.get("message") or {"content": choice.get("text")}
    reasoning, answer = message.get("reasoning") or message.get("reasoning_content"), message.get("content") or ""
    return with_reasoning(reasoning, answer) if reasoning else answer


def _tokens_until_stop(prompt_set: PromptSet, text: str, generated: int | None) -> int | None:
    """Return the number of tokens up to the first stop string, which the server may have run past.

    In that case the text is encoded again, which may split it a little differently than the model did.
    """
    ends = {text.index(stop) + len(stop): stop for stop in prompt_set.stops if stop in text}
    if generated is None or not ends or ends[min(ends)] in stops_to_send(prompt_set.stops):
        return generated
    return min(generated, len(prompt_set.tokenizer.encode(text[: min(ends)], add_special_tokens=False)))
