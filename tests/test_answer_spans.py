"""The tokens that a model would generate are found in any template. WINNOW_CHAT_TEMPLATES has real ones."""

import os
import re
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from winnow.data.kinds import NO_CALL, Kind
from winnow.data.labels import token_labels
from winnow.data.pack import Encoded
from winnow.data.render import render_chat
from winnow.data.rows import recognise
from winnow.data.template import ChatTemplate

import sampling
import tiny

FOLDER = Path(os.environ.get("WINNOW_CHAT_TEMPLATES", Path(__file__).parents[2] / "shared/data/templates"))
REAL = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}
TEMPLATES = {"none": None, "no generation prompt": tiny.TEMPLATE, **sampling.TEMPLATES, **REAL}
if not REAL:
    TEMPLATES["real"] = pytest.mark.skip(reason="WINNOW_CHAT_TEMPLATES holds no templates")
ANY_TEMPLATE = [pytest.param(name, marks=[TEMPLATES[name]] if name == "real" else []) for name in TEMPLATES]


def turn(role, content="", **more):
    return {"role": role, "content": content, **more}


def calls(*numbers):
    return [{"name": f"Called{number}", "arguments": {"city": f"Called{number}0"}} for number in numbers]


# Each word says what kind it is.
TOOLS = [{"name": "weather", "description": "Given9", "parameters": {"city": {"type": "str", "description": "Any"}}}]
CHAT = [turn("user", "Given1"), turn("assistant", " Said1\n"), turn("user", "Given2"), turn("assistant", "Said2")]
ROWS = {
    "chat": [turn("system", "Given0"), *CHAT],
    "reasoning": [*CHAT[:3], turn("assistant", "Said2", reasoning="Thought1")],
    "calls": [
        *(CHAT[0], turn("assistant", tool_calls=calls(1, 2)), turn("tool", "Given3"), turn("tool", "Given4")),
        *(turn("assistant", "Said3", tool_calls=calls(3)), turn("tool", ""), *CHAT[1:]),
    ],
    "reasoning and a call": [
        CHAT[0],
        turn("assistant", reasoning="Thought1", tool_calls=calls(1)),
        turn("tool", "Given3"),
    ],
    "text and a call": [CHAT[0], turn("assistant", "Said1", tool_calls=calls(1)), turn("tool", "Given3"), CHAT[3]],
    "a repeated question": [*CHAT[:2], CHAT[0], turn("assistant", tool_calls=calls(1)), turn("tool", "Given3")],
    "a result as the user's": [
        *CHAT[:1],
        turn("assistant", "Said1", reasoning="Thought1"),
        turn("user", "<tool_response>Given2</tool_response>"),
        CHAT[3],
    ],
    "two answers": [*CHAT[:2], CHAT[3]],
}
KINDS = {"Given": Kind.PROMPT, "Said": Kind.ANSWER_TEXT, "Thought": Kind.REASONING, "Called": Kind.TOOL_CALL}


def heldout(rows, template=tiny.TEMPLATE, **changes):
    return sampling.sample(sampling.listed(rows), tiny.tokenizer(template), calibrated_on=set(), **changes)


def labelled(messages, template):
    """Return a row's text, and each character's kind and call."""
    tokenizer, has_calls = tiny.tokenizer(template), any("tool_calls" in message for message in messages)
    drawn = heldout([{"messages": messages, "tools": TOOLS if has_calls else []}], template, seq_len=10**5)
    assert not any("can't be found" in warning for warning in drawn.warnings)
    kinds, numbers = [Kind.PROMPT, *drawn.labels.kinds[:-1]], [NO_CALL, *drawn.labels.calls[:-1]]
    runs = groupby(zip(kinds, numbers, drawn.sequences[0], strict=True), lambda token: token[:2])
    pieces = [(*label, tokenizer.decode([token[2] for token in run])) for label, run in runs]
    return "".join(text for *_, text in pieces), [(kind, call) for kind, call, text in pieces for _ in text]


def generated(text, labels):
    runs = groupby(zip(text, labels, strict=True), lambda pair: pair[1][0] != Kind.PROMPT)
    return ["".join(character for character, _ in run) for is_generated, run in runs if is_generated]


@pytest.mark.parametrize("name", ANY_TEMPLATE)
def test_every_word_of_a_row_has_its_kind_and_no_turns_header_is_generated(name):
    for shape, messages in ROWS.items():
        text, labels = labelled(messages, TEMPLATES[name])
        words = {word[0]: word for word in reversed(list(re.finditer(r"(Given|Said|Thought|Called)(\d)\d?", text)))}
        assert "Given1" in words and len(words) > 1
        for word in words.values():
            call = int(word[2]) - 1 if word[1] == "Called" else NO_CALL
            (found,) = set(labels[word.start() : word.end()])
            assert found[0] == KINDS[word[1]] and (found[1] == NO_CALL) == (call == NO_CALL), (shape, word[0])
        called = [labels[word.start()][1] for word in words.values() if word[1] == "Called"]
        assert len(set(called)) == len({word[2] for word in words.values() if word[1] == "Called"})
        if shape in ("chat", "calls"):
            assert not re.search(r"(?i)user|assistant|model|INST|result|observation", "".join(generated(text, labels)))


@pytest.mark.parametrize("name", REAL)
def test_an_answer_is_what_follows_it_in_a_finished_conversation_up_to_the_end_of_turn(name):
    tokenizer = tiny.tokenizer(REAL[name])
    text, labels = labelled(CHAT[2:], REAL[name])
    assert generated(text, labels) == ["Said2" + render_chat(tokenizer, CHAT[2:]).partition("Said2")[2].rstrip()]


@pytest.mark.skipif(not REAL, reason="WINNOW_CHAT_TEMPLATES holds no templates")
@pytest.mark.parametrize(
    ("name", "thought", "call"),
    [
        (
            "qwen3",
            "<think>\nThought1\n</think>\n\n",
            '<tool_call>\n{"name": "Called1", "arguments": {"city": "Called10"}}\n</tool_call><|im_end|>',
        ),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Thought1<|end|>",
            '<|start|>assistant to=functions.Called1<|channel|>commentary json<|message|>{"city": "Called10"}<|call|>',
        ),
    ],
)
def test_reasoning_and_a_call_include_their_markup(name, thought, call):
    text, labels = labelled(ROWS["reasoning and a call"], REAL[name])
    for kind, expected in ((Kind.REASONING, thought), (Kind.TOOL_CALL, call)):
        assert "".join(character for character, label in zip(text, labels, strict=True) if label[0] == kind) == expected


def test_a_template_that_changes_the_markers_is_warned_of():
    drawn = heldout([{"messages": CHAT}], "{% for m in messages %}{{ m.content | upper }}{% endfor %}")
    assert not drawn.labels.kinds.any() and "answer_kl leaves those rows out" in next(iter(drawn.warnings))


def test_a_tokenizer_without_offsets_gives_the_same_labels(monkeypatch):
    tokenizer, example = tiny.tokenizer(sampling.TEMPLATES["dict"]), recognise({"messages": ROWS["calls"]})
    rendered = (template := ChatTemplate(tokenizer)).render(example)
    row = Encoded(tokenizer.encode(rendered.text, add_special_tokens=False))
    arguments = (tokenizer, row, rendered.text, template.answer_spans(example, rendered))
    with_offsets = token_labels(*arguments)
    monkeypatch.setattr(type(tokenizer), "is_fast", False)
    assert np.array_equal(token_labels(*arguments), with_offsets)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=8), st.integers(8, 60), st.booleans())
def test_labels_follow_their_tokens_through_packing_and_windows(lengths, seq_len, packing):
    rows = [
        {"prompt": "p" * length, "completion": "ABCDEFGH"[number] * length} for number, length in enumerate(lengths)
    ]
    drawn = heldout(rows, seq_len=seq_len, packing=packing)
    ends = np.cumsum(list(map(len, drawn.sequences)))
    assert ends[-1] == len(drawn.labels.kinds)
    row_of_letter = {}
    for ids, end in zip(drawn.sequences, ends, strict=True):
        tokens = sampling.TOKENIZER.convert_ids_to_tokens(ids)
        for place, (token, following) in enumerate(pairwise(tokens), end - len(ids)):
            if token == following and token != "<s>":
                assert drawn.labels.kinds[place] == (Kind.ANSWER_TEXT if token.isupper() else Kind.PROMPT)
                if token.isupper():
                    assert row_of_letter.setdefault(token, drawn.labels.rows[place]) == drawn.labels.rows[place]
    assert len(set(row_of_letter.values())) == len(row_of_letter)


def test_every_token_of_plain_text_counts():
    drawn = heldout([{"text": "sift " * count} for count in range(1, 30)], packing=True)
    assert set(drawn.labels.kinds) == {Kind.ANSWER_TEXT}


def test_a_call_that_is_cut_is_not_counted():
    row, template = {"messages": [CHAT[0], turn("assistant", tool_calls=calls(1))]}, sampling.TEMPLATES["dict"]
    length = len(heldout([row], template, seq_len=1000).sequences[0])
    counts = [
        len(set(heldout([row], template, seq_len=n, packing=True).labels.calls) - {NO_CALL})
        for n in (length, length - 1)
    ]
    assert counts == [1, 0]
