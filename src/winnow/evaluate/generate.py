"""A model's raw answers to a benchmark's tasks."""

import logging
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from winnow.evaluate.benchmarks import Task
from winnow.evaluate.decode import decode_greedily, has_plain_cache, rows_that_fit
from winnow.evaluate.plain_decode import decode_plainly
from winnow.evaluate.prompts import encode_prompt, stop_strings, task_text
from winnow.models.compute import Compute
from winnow.progress import progress

log = logging.getLogger(__name__)

_CACHE_SHARE = 0.7  # of the memory that the weights leave


def generate_answers(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    benchmark: str,
    tasks: Sequence[Task],
    max_new_tokens: int,
    compute: Compute,
    description: str,
) -> list[dict[str, Any]]:
    """In the tasks' order. `code` is the answer, after the task's own text if the model only continued it."""
    prompts = [encode_prompt(tokenizer, task["prompt"]) for task in tasks]
    stops = stop_strings(tokenizer, benchmark)
    configured = model.generation_config.eos_token_id
    end_ids = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
    tail = max(map(len, stops))  # tokens, each of which is at least one of a stop string's characters

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def is_finished(ids: list[int]) -> bool:
        text = decode(ids[-tail:])
        return ids[-1] in end_ids or any(stop in text for stop in stops)

    devices = len({parameter.device for parameter in model.parameters()})
    spare_bytes = _CACHE_SHARE * (devices * compute.memory_bytes - model.get_memory_footprint())
    decoder = decode_greedily
    if not has_plain_cache(model):
        log.info("This architecture keeps more than keys and values, so transformers' own `generate` is used")
        decoder = decode_plainly
    answers = {}
    with progress(description, len(tasks)) as bar:
        for index, ids in decoder(
            model,
            prompts,
            is_finished,
            max_new_tokens=max_new_tokens,
            max_rows=rows_that_fit(model, max(map(len, prompts)) + max_new_tokens, spare_bytes),
            batch_tokens=compute.batch_tokens,
            advance=lambda share: bar.update(min(share, bar.total - bar.n)),
        ):
            # Decoded after a token of the prompt, since some tokenizers strip the space that opens a text.
            context = prompts[index][-1:]
            text = decode(context + [token for token in ids if token not in end_ids]).removeprefix(decode(context))
            for stop in stops:
                text = text.partition(stop)[0]
            answers[index] = {
                "task_id": tasks[index]["task_id"],
                "code": text if tokenizer.chat_template else task_text(tasks[index]["prompt"]) + text,
                "new_tokens": len(ids),
                "cut_off": not is_finished(ids),
            }
    return [answers[index] for index in range(len(tasks))]
