"""A model's raw answers to a benchmark's tasks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from winnow.errors import WinnowError
from winnow.evaluate.attention import SKIPS_PADDING
from winnow.evaluate.benchmarks import Task
from winnow.evaluate.decode import decode_greedily, rows_that_fit
from winnow.evaluate.prompts import encode_prompt, stop_strings, task_text
from winnow.models.compute import Compute
from winnow.models.seam import fastest_implementation
from winnow.progress import progress

_CACHE_SHARE = 0.7  # of the memory that the weights leave


def load_model(folder: Path, parameters: int, compute: Compute) -> Any:
    needed = parameters * compute.dtype.itemsize
    if needed > compute.memory_bytes:
        raise WinnowError(
            f"{folder} needs {needed / 1e9:.3g} GB to generate in {compute.dtype_name}, and {compute.device} has "
            f"{compute.memory_bytes / 1e9:.3g} GB (max_memory_gb). If that is the original, set baseline=false; "
            "otherwise raise the ratio, or set benchmarks=[] to measure fidelity alone."
        )
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=compute.dtype,
        device_map=compute.device,
        trust_remote_code=False,
        output_router_logits=False,
    )
    model.config._experts_implementation = fastest_implementation(compute.device)
    if compute.device.type == "cpu":
        model.set_attn_implementation(SKIPS_PADDING)
    return model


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

    spare_bytes = _CACHE_SHARE * (compute.memory_bytes - model.get_memory_footprint())
    answers = {}
    with progress(description, len(tasks)) as bar:
        for index, ids in decode_greedily(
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
