"""Get a model's raw answers, in this process or from a server."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from winnow.data.chat.reasoning import REASONING_MARKS, has_special_marks, thinking_switches, with_reasoning
from winnow.data.chat.render import servers_append_tokens
from winnow.engine.compute import Compute
from winnow.evaluate.code.prompts import PromptSet, Question, chat_messages
from winnow.evaluate.inference.decode.drafts import Draft, Sampler
from winnow.evaluate.inference.decode.schedule import complete
from winnow.evaluate.inference.load import cache_tokens, end_tokens
from winnow.evaluate.servers.client import Server, stops_to_send
from winnow.progress import progress


def generate_answers(
    model: Any,
    compute: Compute,
    prompt_set: PromptSet,
    questions: Sequence[Question],
    description: str = "generate",
    begun: dict[str, list[int]] | None = None,
    tick: Callable[[], object] = lambda: None,
) -> Iterator[dict[str, Any]]:
    """Yield the record of each answer as this process finishes it.

    `begun` has each question's tokens so far, to go on from. It is up to date whenever `tick` is called.
    """
    begun = {} if begun is None else begun
    end_ids = end_tokens(model, prompt_set.tokenizer)
    tail = max(map(len, prompt_set.stops), default=1)  # in tokens, each of which has at least one character

    def decode(ids: list[int]) -> str:
        # In a free answer, special tokens may mark the reasoning.
        return prompt_set.tokenizer.decode(
            ids, skip_special_tokens=prompt_set.form != "chat", clean_up_tokenization_spaces=False
        )

    def ends(ids: list[int]) -> bool:
        text = decode(ids[-tail:]) if prompt_set.stops else ""
        return ids[-1] in end_ids or any(stop in text for stop in prompt_set.stops)

    sampler = Sampler(ends, prompt_set.max_new_tokens, prompt_set.options.temperature, prompt_set.options.top_p)
    question_of = {
        sampler.begin(question.ids, question.seed, begun.setdefault(question.key, [])): question
        for question in questions
    }
    drafts = list(question_of)
    left = _tokens_left(drafts, sampler)
    with progress(description, left) as bar:

        def after_forward_pass() -> None:
            nonlocal left
            before, left = left, _tokens_left(drafts, sampler)
            bar.update(before - left)
            tick()

        for draft in complete(
            model,
            drafts,
            sampler,
            cache_tokens=cache_tokens(model, compute),
            batch_tokens=compute.batch_tokens,
            tick=after_forward_pass,
        ):
            # Decoded after a token of the prompt, since some tokenizers strip the space that opens a text.
            context, tokens = draft.prompt[-1:], [token for token in draft.tokens if token not in end_ids]
            text = decode(context + tokens).removeprefix(decode(context))
            record = prompt_set.record(question_of[draft], text, len(draft.tokens), hit_cap=not draft.has_ended)
            yield record | {"dtype": compute.dtype_name}


def _tokens_left(drafts: Sequence[Draft], sampler: Sampler) -> int:
    """Return the most tokens that the drafts can still need: their unread prompts, and new tokens up to the cap."""
    return sum(
        sampler.max_new_tokens - len(draft.tokens) + (0 if draft.tokens else len(draft.prompt))
        for draft in drafts
        if not sampler.is_done(draft)
    )


def request_answers(
    server: Server, prompt_set: PromptSet, questions: Sequence[Question], description: str = "generate"
) -> Iterator[dict[str, Any]]:
    """Yield the record of each answer as it arrives from the server."""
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
    prompt = question.ids if prompt_set.sends_ids else server.post("apply-template", body)["prompt"]
    ((_, reply),) = server.post_all("completions", [sampling | {"prompt": prompt, "preserved_tokens": marks}])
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
        needs_ids = prompt_set.sends_ids and servers_append_tokens(prompt_set.tokenizer)
        return {"prompt": question.ids if needs_ids else question.text, **seed}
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
