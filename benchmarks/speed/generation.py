"""Measure generation in new tokens per second, the prompts' time included."""

import torch
from setting import QWEN_DEPTH, Rows, Setting, qwen_config
from transformers import AutoModelForCausalLM, GenerationConfig

from winnow.data.chat.render import load_tokenizer
from winnow.engine.backends import fastest_implementation
from winnow.errors import WinnowError
from winnow.evaluate.code.answers import generate_answers
from winnow.evaluate.code.benchmarks import GenerationOptions, find_release, parse_tasks, read_release, smoke_release
from winnow.evaluate.code.prompts import PromptSet
from winnow.evaluate.inference.decode.drafts import Draft, Sampler
from winnow.evaluate.inference.decode.schedule import complete
from winnow.evaluate.inference.load import open_model, with_decode_attention
from winnow.model.checkpoint.weights import Weights

_GREEDY = GenerationOptions(
    prefill=None, thinking=False, max_new_tokens=320, temperature=0, top_p=1, samples=1, seed=0, server_command=None
)


def beside_peers(setting: Setting) -> Rows:
    return _real_answers(setting) if setting.on_cpu else _random_answers(setting)


def _real_answers(setting: Setting) -> Rows:
    """Yield the speed of Winnow and of one stock batch. Both stop at the same strings, and at 320 new tokens."""
    path = find_release("humaneval", setting.given.benchmark_data)
    if setting.given.benchmark_data and not path:
        raise WinnowError(f"--benchmark-data {setting.given.benchmark_data} has no HumanEvalPlus.jsonl.gz.")
    tasks = parse_tasks(read_release(path) if path else smoke_release(), path)
    tasks = tasks[:: max(1, len(tasks) // setting.given.tasks)][: setting.given.tasks]
    tokenizer, stored = load_tokenizer(setting.model, False), open_model(setting.model, False)
    prompt_set = PromptSet(tokenizer, "humaneval", tasks, _GREEDY)
    compute, ours, theirs = stored.with_batch(setting.compute(Weights(setting.model))), [], []
    model = stored.load(compute)
    fast = setting.seconds(lambda: ours.extend(generate_answers(model, compute, prompt_set, prompt_set.questions)))
    model = AutoModelForCausalLM.from_pretrained(setting.model, dtype=compute.dtype)
    inputs = tokenizer.pad(
        {"input_ids": [question.ids for question in prompt_set.questions]}, padding_side="left", return_tensors="pt"
    )
    options = {"max_new_tokens": 320, "do_sample": False, "stop_strings": prompt_set.stops, "tokenizer": tokenizer}
    stock = setting.seconds(
        lambda: theirs.extend(model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :])
    )
    texts = tokenizer.batch_decode(theirs, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    codes = {answer["task_id"]: answer["code"] for answer in ours}
    same = sum(
        prompt_set.record(q, text, 0, False)["code"] == codes[q.task["task_id"]]
        for q, text in zip(prompt_set.questions, texts, strict=True)
    )
    count = sum(answer["new_tokens"] for answer in ours)
    yield (
        f"one stock batch, {len(tasks)} tasks of {'HumanEval' if path else 'smoke'}, {compute.dtype_name}",
        f"{count / stock:.1f} tokens/s",
    )
    yield "Winnow", f"{count / fast:.1f} tokens/s, {stock / fast:.2f} x stock"
    yield "answers that are the same", f"{same} of {len(tasks)}"


def _random_answers(setting: Setting) -> Rows:
    """Yield the speeds for prompts of 160 tokens and 128 new ones. The random model needs 70 GB on the device."""
    with setting.device:
        model = AutoModelForCausalLM.from_config(qwen_config(QWEN_DEPTH), dtype=torch.bfloat16).eval()
    prompts = torch.randint(model.config.vocab_size, (setting.given.tasks, 160)).tolist()
    config = GenerationConfig(max_new_tokens=128, do_sample=False, eos_token_id=-1, pad_token_id=0)

    def check_count(name: str, count: int) -> None:
        if count != 128 * len(prompts):
            raise WinnowError(f"{name} gave only {count} tokens. See its log above.")

    def ours() -> None:
        model.config._experts_implementation = fastest_implementation(setting.device)
        with_decode_attention(model)
        drafts, sampler = list(map(Draft, prompts)), Sampler(lambda _: False, 128)
        finished = complete(model, drafts, sampler, cache_tokens=288 * len(prompts), batch_tokens=8192)
        check_count("Winnow", sum(len(draft.tokens) for draft in finished))

    def one_batch() -> None:
        model.config._experts_implementation = "grouped_mm"
        model.set_attn_implementation("sdpa")
        model.generate(torch.tensor(prompts, device=setting.device), generation_config=config)

    def continuous() -> None:
        outputs = model.generate_batch(prompts, generation_config=config, persistent_manager=True)
        check_count("generate_batch", sum(len(output.generated_tokens) for output in outputs.values()))

    runs = {
        "Winnow, with start-up": ours,
        "Winnow, steady": ours,
        "one batch through generate": one_batch,
        "generate_batch, with start-up": continuous,
        "generate_batch, steady": continuous,
    }
    seconds = {}
    for name, work in runs.items():
        seconds[name] = setting.seconds(work)
        yield name, f"{128 * len(prompts) / seconds[name]:,.0f} tokens/s"
        torch.accelerator.empty_cache()
    yield "Winnow against generate_batch", f"{seconds['generate_batch, steady'] / seconds['Winnow, steady']:.2f} x"
    yield "steps were replayed as graphs", "no" if getattr(model, "winnow_cannot_replay", False) else "yes"
