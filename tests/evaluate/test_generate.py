import json
import re
from collections import Counter
from functools import cache
from random import Random
from types import SimpleNamespace

import pytest
import torch
from evalplus.gen.util import openai_request
from evalplus.provider.openai import OpenAIChatDecoder
from evalplus.provider.utility import make_raw_chat_prompt
from scipy import stats

from winnow.engine.compute import Compute
from winnow.errors import WinnowError
from winnow.evaluate.code import prompts
from winnow.evaluate.code.answers import generate_answers
from winnow.evaluate.code.benchmarks import parse_tasks, smoke_release
from winnow.evaluate.code.extract import extract_solution
from winnow.evaluate.code.prompts import PromptSet
from winnow.evaluate.inference.decode import attention, schedule
from winnow.evaluate.inference.decode.drafts import Draft, Sampler
from winnow.evaluate.inference.load import load_model, open_model, placement
from winnow.model.checkpoint.weights import Weights
from winnow.progress import progress

import tiny
from generating import generation_options, scripted

PROMPTS = [list(range(start, start + length)) for start, length in [(3, 9), (20, 2), (40, 14), (60, 5), (80, 13)]]
TASK = {"task_id": "T/0", "prompt": "def f():\n"}
SMOKE = parse_tasks(smoke_release(), "smoke")
SWITCHED = tiny.TEMPLATE + "{% if add_generation_prompt %}<think>{{ '' if enable_thinking else '</think>' }}{% endif %}"
ALWAYS_THINKS = tiny.TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"


def answers_of(model, tasks, template=tiny.TEMPLATE, compute=None, **config):
    prompt_set = PromptSet(tiny.tokenizer(template), "humaneval", tasks, generation_options(**config))
    answers = generate_answers(model, compute or tiny.compute(), prompt_set, prompt_set.questions)
    return {(answer["task_id"], answer["sample"]): answer for answer in answers}


@pytest.mark.parametrize(("model_type", "temperature"), [("mixtral", 0), ("mixtral", 1), ("lfm2_moe", 0)])
def test_no_token_is_chosen_from_nan_logits(model_type, temperature):
    model = load_model(tiny.weights(tiny.shared(model_type)), tiny.compute())
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.index_fill(0, torch.tensor(200), torch.nan))
    with pytest.raises(WinnowError, match="NaN or infinity as logits"):
        answers_of(model, [TASK], max_new_tokens=2, temperature=temperature)


def ends(ids):
    return ids[-1] % 7 == 0


@cache
def stock_answers(folder, prefix):
    """Return the new tokens that stock transformers gives for each of PROMPTS after `prefix`, one by one."""
    stock, answers = tiny.load(folder), []
    for prompt in PROMPTS:
        ids = stock.generate(torch.tensor([[*prefix, *prompt]]), max_new_tokens=12, min_new_tokens=0, eos_token_id=-1)
        new = ids[0, len(prefix) + len(prompt) :].tolist()
        answers.append(next((new[:end] for end in range(1, 13) if ends(new[:end])), new))
    return answers


@pytest.mark.parametrize("shared", [(), (7, 8, 9, 10, 11, 12, 13)], ids=["distinct", "one system prompt"])
@pytest.mark.parametrize(("cache_tokens", "batch_tokens"), [(1000, 1000), (1000, 20), (50, 20)])
def test_batched_answers_equal_stock_generation_one_by_one(
    any_checkpoint, cache_tokens, batch_tokens, shared, monkeypatch
):
    asked = [[*shared, *prompt] for prompt in PROMPTS]
    monkeypatch.setattr(attention, "_ROWS", 2)
    monkeypatch.setattr(schedule, "_FEWEST_STEPS", 2)  # so that little memory takes several rounds
    expected = stock_answers(any_checkpoint, shared)
    assert len(set(map(len, expected))) > 1

    model = load_model(Weights(any_checkpoint), tiny.compute())
    limits = {"cache_tokens": cache_tokens, "batch_tokens": batch_tokens}
    model.generation_config.repetition_penalty = 5.0  # a checkpoint's settings must not count
    for is_fast in (True, False):
        monkeypatch.setattr(schedule, "has_plain_cache", lambda _, is_fast=is_fast: is_fast)
        drafts = list(map(Draft, asked))
        assert Counter(schedule.complete(model, drafts, Sampler(ends, 12), **limits)) == Counter(drafts)
        assert [draft.tokens for draft in drafts] == expected


@pytest.mark.parametrize("config", [{}, {"temperature": 0.8, "top_p": 0.9, "samples": 2}], ids=["greedy", "sampled"])
def test_an_answer_depends_on_neither_task_order_nor_batch(checkpoint, config, monkeypatch):
    model, tasks = load_model(Weights(checkpoint("qwen3")), tiny.compute()), SMOKE[:5]
    config = config | {"max_new_tokens": 8, "template": None}
    together = answers_of(model, tasks, **config)
    assert len({answer["code"][-8:] for answer in together.values()}) > len(together) / 2
    assert answers_of(model, tasks[::-1], **config) == together
    assert answers_of(model, tasks[2:3], **config).items() <= together.items()
    assert answers_of(model, tasks, compute=tiny.compute(batch_tokens=1, memory_bytes=1), **config) == together
    assert (answers_of(model, tasks, seed=1, **config) == together) == ("temperature" not in config)
    monkeypatch.setattr(schedule, "has_plain_cache", lambda _: False)
    assert answers_of(model, tasks, **config) == together


def test_tokens_are_drawn_from_the_tempered_nucleus():
    drafts = [Draft([0], Random(seed)) for seed in range(4000)]
    probabilities = torch.tensor([0.05, 0.5, 0.15, 0.3])
    Sampler(lambda _: True, 1, temperature=2, top_p=0.7).extend(drafts, 2 * probabilities.log().expand(len(drafts), -1))
    counts = Counter(draft.tokens[0] for draft in drafts)
    assert set(counts) == {1, 3}
    assert stats.binomtest(counts[1], len(drafts), 0.5 / 0.8).pvalue > 0.01


def test_the_chat_prompts_equal_those_of_evalplus(monkeypatch):
    tokenizer, task = tiny.tokenizer(tiny.TEMPLATE.replace("{{ strftime_now('%Y') }}", "")), "\ndef f():\n"
    theirs = make_raw_chat_prompt(task, prompts._INSTRUCTION, prompts._PREFILL, tokenizer)
    (question,) = PromptSet(tokenizer, "humaneval", [TASK | {"prompt": task}], generation_options()).questions
    assert tokenizer.decode(question.ids) == theirs

    def echo(_, message, **__):
        return SimpleNamespace(choices=[SimpleNamespace(message=SimpleNamespace(content=message))])

    monkeypatch.setattr(openai_request, "make_auto_request", echo)
    (message,) = OpenAIChatDecoder("unused", instruction_prefix=prompts._INSTRUCTION).codegen(task)
    assert prompts.chat_messages(task) == [{"role": "user", "content": message}]


@pytest.mark.parametrize(
    ("template", "config", "context", "form", "thinks", "cap", "ending"),
    [
        (None, {"thinking": True}, None, "base", False, 768, "def f():\n"),
        (SWITCHED, {}, None, "prefill", False, 768, "```python\n"),
        (SWITCHED, {"prefill": False}, None, "chat", False, 4096, "<think></think>"),
        (SWITCHED, {"thinking": True}, None, "chat", True, 16384, "<think>"),
        (SWITCHED, {"thinking": True, "max_new_tokens": 9}, None, "chat", True, 9, "<think>"),
        (ALWAYS_THINKS, {"prefill": False}, None, "chat", True, 16384, "<think>\n"),
        (tiny.TEMPLATE, {"thinking": True}, None, "chat", False, 4096, "```</s>"),
        (None, {}, 100, "base", False, 90, "def f():\n"),
    ],
)
def test_the_prompt_and_cap_suit_the_model_and_mode(template, config, context, form, thinks, cap, ending):
    prompt_set = PromptSet(tiny.tokenizer(template), "humaneval", [TASK], generation_options(**config), context)
    stored = prompt_set.record(prompt_set.questions[0], "", 1, hit_cap=False)["settings"]
    assert (stored["prompt"], stored["thinking"], stored["max_new_tokens"]) == (form, thinks, cap)
    assert prompt_set.questions[0].text.endswith(ending)


def test_a_prompt_longer_than_the_context_is_refused():
    with pytest.raises(WinnowError, match="10 tokens, and the model's context holds 10"):
        PromptSet(tiny.tokenizer(None), "humaneval", [TASK], generation_options(), 10)


@pytest.mark.parametrize(
    ("template", "prefill", "says", "code", "cut_off"),
    [
        (tiny.TEMPLATE, True, "x = 1\n```\nThis sets x.", "x = 1", False),
        (tiny.TEMPLATE, False, "```\nx = 1\n```\nSo.</s>", "```\nx = 1\n```\nSo.", False),
        (tiny.TEMPLATE, True, "x = 1</s>y = 2", "x = 1", False),
        (tiny.TEMPLATE, True, "x" * 29 + "</s>", "x" * 29, False),
        (tiny.TEMPLATE, True, "x" * 40, "x" * 30, True),
        (None, True, "    return 1\ndef g():", "def f():\n    return 1", False),
    ],
)
def test_an_answer_ends_at_a_stop_or_the_cap(checkpoint, template, prefill, says, code, cut_off):
    (answer,) = answers_of(scripted(checkpoint, says), [TASK], template, prefill=prefill, max_new_tokens=30).values()
    assert (answer["code"], answer["cut_off"]) == (code, cut_off)


def test_a_draft_in_reasoning_that_the_template_began_is_no_answer(checkpoint):
    model = scripted(checkpoint, "```\ndef f(): return 1\n```\nHmm, wait, or")
    (answer,) = answers_of(model, [TASK], SWITCHED, thinking=True, max_new_tokens=30).values()
    assert "def f" in answer["code"] and extract_solution(answer["code"], "f", is_chat=True) == ""


@pytest.mark.parametrize("pickled", [False, True])
def test_a_dense_model_answers_as_in_stock_transformers(tmp_path, pickled):
    stock = tiny.save_minicpm3(tmp_path, pickled)
    stored = open_model(tmp_path, trust_remote_code=False)
    assert stored.parameters == stock.num_parameters() and stored.dtype == "float32"
    answers = answers_of(stored.load(tiny.compute()), SMOKE[:3], None, max_new_tokens=6)
    for task in SMOKE[:3]:
        ids = torch.tensor([tiny.tokenizer().encode(task["prompt"])])
        whole = stock.generate(ids, max_new_tokens=6, eos_token_id=tiny.EOS)[0]
        assert answers[task["task_id"], 0]["code"] == tiny.tokenizer().decode(whole, skip_special_tokens=True)


def test_a_compared_model_with_a_missing_tensor_is_not_scored(tmp_path):
    tiny.save_minicpm3(tmp_path)
    depth = json.loads((tmp_path / "config.json").read_text())["num_hidden_layers"]
    tiny.edit_json(tmp_path / "config.json", num_hidden_layers=depth + 1)
    with pytest.raises(WinnowError, match=f"lacks the tensor model.layers.{depth}"):
        open_model(tmp_path, trust_remote_code=False).load(tiny.compute())


def test_a_model_too_large_to_generate_with_is_refused(checkpoint):
    with pytest.raises(WinnowError, match="baseline=false"):
        load_model(Weights(checkpoint("granite")), tiny.compute(memory_bytes=10**5))


def test_a_model_is_spread_only_when_one_gpu_is_too_small():
    first = torch.device("cuda", 0)
    compute = Compute(first, torch.bfloat16, 1, memory_bytes=100, peers=(1, 2))
    assert placement(80, compute, "m") == {"device_map": first}
    assert placement(200, compute, "m") == {"device_map": "balanced", "max_memory": {0: 90, 1: 90, 2: 90}}
    with pytest.raises(WinnowError, match="3 devices have"):
        placement(290, compute, "m")


@pytest.mark.parametrize("is_fast", [True, False])
@pytest.mark.parametrize(("resumed", "percentages"), [(0, [55, 60, 65, 70, 100]), (5, [20, 40, 60, 80, 100])])
def test_the_progress_bar_moves_with_every_token(checkpoint, monkeypatch, is_fast, resumed, percentages):
    bars, seen = [], []

    def recorded_progress(description, total):
        bars.append(progress(description, total))
        return bars[-1]

    monkeypatch.setattr("winnow.evaluate.code.answers.progress", recorded_progress)
    monkeypatch.setattr(schedule, "has_plain_cache", lambda _: is_fast)
    prompt_set = PromptSet(tiny.tokenizer(None), "humaneval", [TASK], generation_options(max_new_tokens=10))
    (question,) = prompt_set.questions  # of 10 tokens
    model, begun = scripted(checkpoint, "pass</s>"), {question.key: [5] * resumed}
    (answer,) = generate_answers(
        model, tiny.compute(), prompt_set, [question], begun=begun, tick=lambda: seen.append(str(bars[0]))
    )
    assert answer["code"].endswith("pass")
    assert [int(re.search(r"(\d+)%", line)[1]) for line in seen] == percentages
    assert all(re.search(r"\d:\d\d left", line) for line in seen)
