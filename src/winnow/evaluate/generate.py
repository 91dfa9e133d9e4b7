"""A model's raw answers, generated in this process."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from winnow.evaluate.prompt_set import PromptSet, Question
from winnow.inference.decode.drafts import Sampler
from winnow.inference.decode.schedule import cache_bytes_per_token, complete
from winnow.inference.load import CACHE_SHARE, end_tokens
from winnow.progress import progress
from winnow.runtime.compute import Compute


def generate_answers(
    model: Any,
    compute: Compute,
    prompt_set: PromptSet,
    questions: Sequence[Question],
    description: str = "generate",
    begun: dict[str, list[int]] | None = None,
    tick: Callable[[], object] = lambda: None,
) -> Iterator[dict[str, Any]]:
    """As they finish. `begun` has the tokens so far by question, to go on from, and is up to date at every `tick`."""
    begun = {} if begun is None else begun
    end_ids = end_tokens(model, prompt_set.tokenizer)
    tail = max(
        map(len, prompt_set.stops), default=1
    )  # tokens, each of which is at least one of a stop string's characters

    def decode(ids: list[int]) -> str:
        # In a free answer, special tokens may mark the reasoning.
        return prompt_set.tokenizer.decode(
            ids, skip_special_tokens=prompt_set.form != "chat", clean_up_tokenization_spaces=False
        )

    def ends(ids: list[int]) -> bool:
        text = decode(ids[-tail:]) if prompt_set.stops else ""
        return ids[-1] in end_ids or any(stop in text for stop in prompt_set.stops)

    devices = len({parameter.device for parameter in model.parameters()})
    spare_bytes = CACHE_SHARE * (devices * compute.memory_bytes - model.get_memory_footprint())
    sampler = Sampler(ends, prompt_set.max_new_tokens, prompt_set.options.temperature, prompt_set.options.top_p)
    asked = {sampler.begin(own.ids, own.seed, begun.setdefault(own.key, [])): own for own in questions}
    with progress(description, len(questions)) as bar:
        for draft in complete(
            model,
            list(asked),
            sampler,
            cache_tokens=int(spare_bytes // cache_bytes_per_token(model)),
            batch_tokens=compute.batch_tokens,
            tick=lambda: (bar.update(0), tick()),
        ):
            # Decoded after a token of the prompt, since some tokenizers strip the space that opens a text.
            context, tokens = draft.prompt[-1:], [token for token in draft.tokens if token not in end_ids]
            text = decode(context + tokens).removeprefix(decode(context))
            bar.update()
            record = prompt_set.record(asked[draft], text, len(draft.tokens), hit_cap=not draft.has_ended)
            yield record | {"dtype": compute.dtype_name}
