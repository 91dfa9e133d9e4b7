import pytest
import torch
from evalplus.provider.utility import make_raw_chat_prompt

from winnow.errors import WinnowError
from winnow.evaluate import attention, prompts
from winnow.evaluate.decode import decode_greedily
from winnow.evaluate.generate import generate_answers
from winnow.evaluate.load import load_model, placement
from winnow.evaluate.plain_decode import decode_plainly
from winnow.models.compute import Compute
from winnow.models.weights import Weights

import tiny

PROMPTS = [list(range(start, start + length)) for start, length in [(3, 9), (20, 2), (40, 14), (60, 5), (80, 13)]]
TASK = {"task_id": "T/0", "prompt": "def f():\n"}


@pytest.mark.parametrize("shared", [[], [7, 8, 9, 10, 11, 12, 13]], ids=["distinct", "one system prompt"])
@pytest.mark.parametrize(("max_rows", "batch_tokens"), [(5, 1000), (5, 20), (2, 20)])
def test_batched_answers_equal_stock_generation_one_by_one(any_checkpoint, max_rows, batch_tokens, shared, monkeypatch):
    asked = [shared + prompt for prompt in PROMPTS]
    monkeypatch.setattr(attention, "_ROWS", 2)

    def is_finished(ids):
        return ids[-1] % 7 == 0

    stock, expected = tiny.load(any_checkpoint), {}
    for index, prompt in enumerate(asked):
        ids = stock.generate(torch.tensor([prompt]), max_new_tokens=12, min_new_tokens=0, eos_token_id=-1)
        new = ids[0, len(prompt) :].tolist()
        expected[index] = next((new[:end] for end in range(1, 13) if is_finished(new[:end])), new)
    assert len({len(answer) for answer in expected.values()}) > 1

    model, shares = load_model(Weights(any_checkpoint), tiny.compute()), []
    limits = {"max_new_tokens": 12, "max_rows": max_rows, "batch_tokens": batch_tokens}
    model.generation_config.repetition_penalty = 5.0  # a checkpoint's own settings must not count
    for decode in (decode_greedily, decode_plainly):
        assert dict(decode(model, asked, is_finished, **limits, advance=shares.append)) == expected
    assert sum(shares) == pytest.approx(2 * len(PROMPTS))


def test_the_chat_prompt_is_evalplus_own():
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("{{ strftime_now('%Y') }}", ""))
    theirs = make_raw_chat_prompt("\ndef f():\n", prompts._INSTRUCTION, prompts._PREFILL, tokenizer)
    assert tokenizer.decode(prompts.encode_prompt(tokenizer, "\ndef f():\n")) == theirs


@pytest.mark.parametrize(
    ("template", "says", "code", "cut_off"),
    [
        (tiny.TEMPLATE, "x = 1\n```\nThis sets x.", "x = 1", False),
        (tiny.TEMPLATE, "x = 1</s>y = 2", "x = 1", False),
        (tiny.TEMPLATE, "x" * 40, "x" * 30, True),
        (None, "    return 1\ndef g():", "def f():\n    return 1", False),
    ],
)
def test_an_answer_ends_at_a_stop_or_the_cap(checkpoint, template, says, code, cut_off):
    tokenizer = tiny.tokenizer(template)
    script = iter(tokenizer.encode(says, add_special_tokens=False))
    model = load_model(Weights(checkpoint("granite")), tiny.compute())
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(script)), 1e9))
    (answer,) = generate_answers(model, tokenizer, "humaneval", [TASK], 30, tiny.compute(), "test")
    assert (answer["code"], answer["cut_off"]) == (code, cut_off)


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
