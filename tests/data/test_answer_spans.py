"""The tokens that a model would generate are found in any template. WINNOW_CHAT_TEMPLATES has real ones."""

import re
from itertools import chain, groupby, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from winnow.data.chat.render import render_chat
from winnow.data.chat.template import ChatTemplate
from winnow.data.kinds import NO_CALL, Kind
from winnow.data.rows.shapes import recognise
from winnow.data.sampling.labels import token_labels
from winnow.data.sampling.pack import Encoded

import sampling
import tiny
from chats import ANY_TEMPLATE, CHAT, REAL, ROWS, TEMPLATES, WORD, calls, chat_template, example, needs_real, row, turn

KINDS = {"Given": Kind.PROMPT, "Said": Kind.ANSWER_TEXT, "Thought": Kind.REASONING, "Called": Kind.TOOL_CALL}


def heldout(rows, template=tiny.TEMPLATE, **changes):
    return sampling.sample(sampling.listed(rows), tiny.tokenizer(template), calibrated_on=set(), **changes)


def labelled(messages, template):
    """Return a row's text, and each character's kind and call."""
    tokenizer, drawn = tiny.tokenizer(template), heldout([row(messages)], template, seq_len=10**5)
    assert not any("can't be found" in warning for warning in drawn.warnings)
    kinds, numbers = [Kind.PROMPT, *drawn.labels.kinds[:-1]], [NO_CALL, *drawn.labels.calls[:-1]]
    runs = groupby(zip(kinds, numbers, drawn.sequences[0], strict=True), lambda token: token[:2])
    pieces = [(*label, tokenizer.decode([token[2] for token in run])) for label, run in runs]
    return "".join(text for *_, text in pieces), [(kind, call) for kind, call, text in pieces for _ in text]


def spanned(messages, name):
    """Return the same from the spans alone, which is quicker."""
    rendered = chat_template(name).render(given := example(messages))
    labels = [(Kind.PROMPT, NO_CALL)] * len(rendered.text)
    for span in chat_template(name).answer_spans(given, rendered):
        labels[span.start : span.end] = [(span.kind, span.call)] * (span.end - span.start)
    return rendered.text, labels


def generated(text, labels):
    runs = groupby(zip(text, labels, strict=True), lambda pair: pair[1][0] != Kind.PROMPT)
    return ["".join(character for character, _ in run) for is_generated, run in runs if is_generated]


@pytest.mark.parametrize("name", ANY_TEMPLATE)
def test_every_word_of_a_row_has_its_kind_and_no_turns_header_is_generated(name):
    for shape, messages in ROWS.items():
        text, labels = labelled(messages, TEMPLATES[name]) if shape == "calls" else spanned(messages, name)
        words = {word[0]: word for word in reversed(list(re.finditer(WORD, text)))}
        assert "Given1" in words and len(words) > 1
        for word in words.values():
            call = int(word[2]) - 1 if word[1] == "Called" else NO_CALL
            (found,) = set(labels[word.start() : word.end()])
            assert found[0] == KINDS[word[1]] and (found[1] == NO_CALL) == (call == NO_CALL), (shape, word[0])
        called = [labels[word.start()][1] for word in words.values() if word[1] == "Called"]
        assert len(set(called)) == len({word[2] for word in words.values() if word[1] == "Called"})
        if shape in ("chat", "calls"):
            # In gpt-oss's format, a model that has said something opens its call with a header.
            pieces = re.sub(r"Said3<\|end\|><\|start\|>assistant", "", "".join(generated(text, labels)))
            assert not re.search(r"(?i)user|assistant|model|INST|result|observation", pieces)


@pytest.mark.parametrize("name", REAL)
def test_an_answer_is_what_follows_it_in_a_finished_conversation_up_to_the_end_of_turn(name):
    tokenizer = tiny.tokenizer(REAL[name])
    text, labels = labelled(CHAT[2:], REAL[name])
    assert generated(text, labels) == ["Said2" + render_chat(tokenizer, CHAT[2:]).partition("Said2")[2].rstrip()]


@needs_real
@pytest.mark.parametrize(
    ("name", "thought", "call"),
    [
        (
            "qwen3",
            "<think>\nThought1\n</think>\n\n",
            '<tool_call>\n{"name": "Called1", "arguments": {"city": "Called10"}}\n</tool_call><|im_end|>',
        ),
        (
            "gemma4",
            "<|channel>thought\nThought1\n<channel|>",
            '<|tool_call>call:Called1{city:<|"|>Called10<|"|>}<tool_call|><|tool_response>',
        ),
        ("ministral-reason", "[THINK]Thought1[/THINK]", '[TOOL_CALLS]Called1[ARGS]{"city": "Called10"}</s>'),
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


@pytest.mark.parametrize("name", REAL)
def test_the_reasoning_of_an_earlier_round_is_generated_as_that_of_the_last_is(name):
    text, labels = spanned(ROWS["reasoning in every round"], name)
    thoughts = "".join(character for character, label in zip(text, labels, strict=True) if label[0] == Kind.REASONING)
    last = thoughts[-len(thoughts) // 3 :]
    assert "Thought3" in last and thoughts == "".join(last.replace("3", number) for number in "123")


def test_the_turns_of_a_long_row_cost_a_few_short_renderings_each_which_are_remembered(monkeypatch):
    steps = [[turn("assistant", f"Said {n}", tool_calls=calls(1)), turn("tool", "Given " * 500)] for n in range(100)]
    tokenizer, given = tiny.tokenizer(sampling.TEMPLATES["dict"]), example([CHAT[0], *chain(*steps)])
    rendered = (template := ChatTemplate(tokenizer)).render(given)
    texts, apply = [], tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: texts.append(apply(*a, **k)) or texts[-1])
    assert {span.call for span in template.answer_spans(given, rendered)} == {NO_CALL, *range(100)}
    assert len(texts) <= 4 * len(steps) and max(map(len, texts)) < 1000
    texts.clear()
    template.answer_spans(given, rendered)
    assert texts == []


def test_a_template_that_changes_the_markers_is_warned_of():
    drawn = heldout([{"messages": CHAT}], "{% for m in messages %}{{ m.content | upper }}{% endfor %}")
    assert not drawn.labels.kinds.any() and "answer_kl leaves those rows out" in next(iter(drawn.warnings))


def test_a_tokenizer_without_offsets_gives_the_same_labels(monkeypatch):
    tokenizer, given = tiny.tokenizer(sampling.TEMPLATES["dict"]), recognise({"messages": ROWS["calls"]})
    rendered = (template := ChatTemplate(tokenizer)).render(given)
    encoded = Encoded(tokenizer.encode(rendered.text, add_special_tokens=False))
    arguments = (tokenizer, encoded, rendered.text, template.answer_spans(given, rendered))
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
    called, template = {"messages": [CHAT[0], turn("assistant", tool_calls=calls(1))]}, sampling.TEMPLATES["dict"]
    length = len(heldout([called], template, seq_len=1000).sequences[0])
    counts = [
        len(set(heldout([called], template, seq_len=n, packing=True).labels.calls) - {NO_CALL})
        for n in (length, length - 1)
    ]
    assert counts == [1, 0]
