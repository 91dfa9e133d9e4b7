"""Generate a model's raw answers in this process."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from winnow.engine.compute import Compute
from winnow.evaluate.inference.decode.drafts import Draft, Sampler
from winnow.evaluate.inference.decode.schedule import cache_bytes_per_token, complete
from winnow.evaluate.inference.load import CACHE_SHARE, end_tokens
from winnow.evaluate.prompt_set import PromptSet, Question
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
    """Yield the record of each answer as it finishes.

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


def cache_tokens(model: Any, compute: Compute) -> int:
    """Return how many tokens' keys and values fit beside the loaded model."""
    devices = len({parameter.device for parameter in model.parameters()})
    spare_bytes = CACHE_SHARE * (devices * compute.memory_bytes - model.get_memory_footprint())
    return int(spare_bytes // cache_bytes_per_token(model))


def _tokens_left(drafts: Sequence[Draft], sampler: Sampler) -> int:
    """Return the most tokens that the drafts can still need: their unread prompts, and new tokens up to the cap."""
    return sum(
        sampler.max_new_tokens - len(draft.tokens) + (0 if draft.tokens else len(draft.prompt))
        for draft in drafts
        if not sampler.is_done(draft)
    )
