"""All of a conversation reaches its text in the template's form, or a warning names what does not."""

import json
import random
import re
from itertools import pairwise

import pytest
from jinja2 import TemplateError

from winnow.data.chat.render import render_chat
from winnow.data.rows.shapes import recognise
from winnow.data.sampling import sample
from winnow.data.sampling.token_file import write_token_file
from winnow.data.tokens import Tokens
from winnow.model.tensors.files import write_tensors
from winnow.report.data import write_data_tables
from winnow.report.files import SampleFiles

import sampling
import tiny
from chats import (
    ANY_TEMPLATE,
    CHAT,
    REAL,
    ROWS,
    STEP,
    TOOLS,
    WORD,
    answer,
    chat_template,
    example,
    needs_real,
    result,
    turn,
    user,
)
from paths import TESTS

CASES = {path.stem: json.loads(path.read_text()) for path in sorted((TESTS / "cases").glob("*.jsonl"))}
CASE_TEXTS = ("Any bolts?", "40 left", "Yes.", "bad JSON", "LATER RULE: use French.", "Be brief.", "Nuts?", "Non.")
CASE_TEXTS += ("B17", "9 cents", "Need the count.", "I will check.")
NEVER_SEEN = "which calibration never sees"


def text_of(name, messages):
    return chat_template(name).render(example(messages)).text


def stock(name, messages, **options):
    """Return what the template itself makes of the turns, given reasoning under every usual key."""
    given = example(messages)
    turns = [
        m | dict.fromkeys(("reasoning_content", "thinking"), m["reasoning"]) if "reasoning" in m else m
        for m in given.messages
    ]
    return render_chat(tiny.tokenizer(REAL[name]), turns, given.tools, **options)


def words(text):
    return [word[0] for word in re.finditer(WORD, text)]


def check_whole(name, messages):
    """Check that each word is there, once unless it names a tool, and that nothing of Winnow's is left."""
    rendered = chat_template(name).render(example(messages))
    wanted, found = words(json.dumps(messages)), words(rendered.text)
    for word in set(wanted):
        is_name = re.fullmatch(r"Called\d", word)
        assert found.count(word) >= 1 if is_name else found.count(word) == wanted.count(word), (word, messages)
    assert "Winnow" not in rendered.text and rendered.text.count("<s>") <= 1
    assert not any(NEVER_SEEN in warning for warning in rendered.warnings), messages
    return rendered


@pytest.mark.parametrize("name", ANY_TEMPLATE)
def test_every_shape_is_whole_and_keeps_the_form_that_the_template_has_for_simple_rows(name):
    simple = check_whole(name, [ROWS["chat"][0], *STEP, answer(1, 1)]).warnings
    for shape, messages in ROWS.items():
        new = set(check_whole(name, messages).warnings) - set(simple)
        assert all(re.search("system turns after|results that follow no call", warning) for warning in new), shape


def random_conversation(draw):
    turns, called = [], iter(range(1, 10))
    for number in range(1, draw.randint(3, 9)):
        role = draw.choice(["system", "user", "user", "assistant", "assistant", "assistant", "tool", "tool"])
        parts = (draw.choice([None, number]), draw.choice([None, number]))
        numbers = [n for _ in range(draw.choice([0, 0, 1, 2])) if (n := next(called, None))]
        turns.append(answer(*parts, numbers) if role == "assistant" else turn(role, f"Given{number}"))
    return turns


@pytest.mark.parametrize("name", ANY_TEMPLATE)
def test_turns_in_any_order_are_whole(name):
    draw = random.Random(name)
    for _ in range(25):
        check_whole(name, random_conversation(draw))


@pytest.mark.parametrize("name", ANY_TEMPLATE)
def test_the_cases_that_lost_text_are_whole(name):
    for case, given in CASES.items():
        rendered = chat_template(name).render(recognise(given))
        assert [piece for piece in CASE_TEXTS if piece in json.dumps(given) and piece not in rendered.text] == [], case
        assert not any(NEVER_SEEN in warning for warning in rendered.warnings)
    broken = chat_template(name).render(recognise(CASES["broken-arguments-then-retry"])).text
    assert '{"item":"bo' in broken.replace('\\"', '"').replace('{"item":"bolts', "")


@pytest.mark.parametrize("name", REAL)
def test_a_row_that_the_template_keeps_whole_is_left_as_the_template_renders_it(name):
    compared = 0
    for shape, messages in ROWS.items():
        is_joined = any(first["role"] == second["role"] != "tool" for first, second in pairwise(messages))
        if is_joined or shape == "broken arguments" or any("reasoning" in message for message in messages):
            continue
        try:
            expected = stock(name, messages)
        except (TemplateError, TypeError):
            continue
        if set(words(expected)) >= set(words(json.dumps([messages, example(messages).tools]))):
            compared += 1
            assert text_of(name, messages) == expected, shape
    assert compared >= 1


@needs_real
@pytest.mark.parametrize("shape", ["reasoning in every round", "an agent's two rounds", "a result as the user's"])
def test_earlier_reasoning_is_what_a_templates_switch_for_keeping_it_gives(shape):
    kept = stock("glm-4.7", ROWS[shape], clear_thinking=False)
    assert text_of("glm-4.7", ROWS[shape]) == kept != stock("glm-4.7", ROWS[shape])


@needs_real
@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("qwen3", "loop.index0 > ns.last_query_index"),
        ("step3.5", "loop.index0 > ns.last_query_index"),
        ("glm-4.6", "loop.index0 > ns.last_user_index"),
    ],
)
def test_earlier_reasoning_is_what_the_template_gives_without_its_condition(name, condition):
    given = example(ROWS["an agent's two rounds"])
    turns = [message | {"reasoning_content": message.get("reasoning")} for message in given.messages]
    expected = render_chat(tiny.tokenizer(REAL[name].replace(condition, "true")), turns, given.tools)
    assert chat_template(name).render(given).text == expected


@needs_real
def test_gpt_oss_gets_each_call_before_its_result_and_the_text_beside_it():
    given = [user(1), answer(1, called=[1, 2]), result(4, tool_call_id="id2"), result(3, tool_call_id="id1"), answer(2)]
    steps = [user(1), answer(1, called=[1]), result(3), answer(called=[2]), result(4)]
    final = "<|start|>assistant<|channel|>final<|message|>Said2<|return|>"
    assert text_of("gpt-oss", given) == stock("gpt-oss", steps) + final
    apart = [user(1), answer(called=[1]), result(3), *steps[3:], answer(1)]
    assert text_of("gpt-oss", ROWS["a turn for each parallel call"]) == stock("gpt-oss", apart)


@needs_real
def test_gemma_4_reasons_in_its_channel_before_a_call_and_an_answer_with_thinking_on():
    step = [user(1), answer(thought=1, called=[1]), result(3)]
    expected = stock("gemma4", step, enable_thinking=True) + "<|channel>thought\nThought2\n<channel|>Said1<turn|>\n"
    assert "<|think|>" in expected and text_of("gemma4", [*step, answer(1, 2)]) == expected
    assert "<|think|>" not in text_of("gemma4", CHAT)


@needs_real
def test_reasoning_takes_the_marks_that_a_template_shows_only_elsewhere():
    given = [user(1), answer(1, 1)]
    parts = [{"type": "thinking", "thinking": "Thought1"}, {"type": "text", "text": "Said1"}]
    ministral = render_chat(tiny.tokenizer(REAL["ministral-reason"]), [user(1), turn("assistant", parts)])
    assert text_of("ministral-reason", given) == ministral
    prompt = stock("deepseek-v3.1", given[:1], add_generation_prompt=True, thinking=True)
    assert text_of("deepseek-v3.1", given).startswith(f"{prompt}Thought1</think>Said1<")


@needs_real
def test_text_goes_before_a_call_in_a_template_that_never_prints_it():
    without = stock("mistral-nemo", [*STEP, answer(2)])
    assert text_of("mistral-nemo", ROWS["text and a call"]) == without.replace("[TOOL_CALLS]", "Said1[TOOL_CALLS]")


@needs_real
def test_a_late_system_turn_stays_in_its_place_and_leaves_the_calls_alone():
    messages = ROWS["a late system turn"]
    for name in ("gpt-oss", "ministral-reason", "trl-qwen3_vl"):
        assert text_of(name, messages) == stock(name, [*messages[:5], turn("user", "Given8\n\nGiven2"), messages[7]])


@needs_real
def test_tools_that_a_template_refuses_go_in_as_text_and_details_that_it_drops_are_warned_of():
    def render(name, argument):
        tool = {"name": "weather", "description": "Given9", "parameters": {"properties": argument}}
        return chat_template(name).render(recognise({"messages": STEP, "tools": [tool]}))

    refused = render("gpt-oss", {"days": {"type": "integer", "enum": [1, 7], "default": 1}})
    assert '"enum": [1, 7]' in refused.text and "to=functions.Called1" in refused.text
    assert refused.warnings == ("The chat template drops tool definitions, so Winnow writes that as text",)
    cut = render("gemma4", {"description": {"type": "string", "description": "Given8"}})
    assert cut.warnings == (f"The chat template drops some details of tool definitions, {NEVER_SEEN}",)


@pytest.mark.parametrize(
    ("printed", "kinds"),
    [
        ("m.content if m.role == 'user'", ["assistant text"]),
        ("m.content if not loop.first", ["user text"]),  # although a later turn has the same words
        ("m.content | replace('Given', '')", ["user text"]),
        ("m.content[:3]", ["user text", "assistant text"]),
        ("m.content | tojson", []),
    ],
)
def test_what_no_reshaping_keeps_is_warned_of_by_cause(printed, kinds):
    template = "{% for m in messages %}[{{ m.role }}]{{ " + printed + " }}{% endfor %}"
    messages = [turn("user", 'Given "é"\n1'), answer(1), turn("user", 'Given "é"\n1 again'), answer(2)]
    expected = [f"The chat template drops some {kind}, {NEVER_SEEN}" for kind in kinds]
    if printed == "m.content[:3]":
        expected.insert(0, sample._NO_SPANS)  # since no answer is whole
    assert sampling.rendered({"messages": messages}, template)[1] == expected


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ({"content": [{"type": "text", "text": "Q"}, {"type": "image"}]}, "parts of type `image`"),
        ({"content": [{"type": "text", "text": "Q"}, {"type": "file", "file": {"id": 1}}]}, "parts of type `file`"),
        ({"content": [{"type": "text", "text": "Q"}, {"type": "new", "value": {"a": "b"}}]}, "parts of type `new`"),
        ({"content": "Q", "tool_plan": "First look"}, "the field `tool_plan` of a message"),
        ({"content": "Q", "text": "Other"}, "the field `text` of a message"),
        ({"content": "Q", "text": "Q", "id": "m1", "weight": 0, "created_at": "May"}, None),
    ],
)
def test_what_cannot_be_read_of_a_message_is_warned_of(message, kind, template):
    text, warnings = sampling.rendered({"messages": [{"role": "user"} | message, answer(1)]}, template)
    assert text == sampling.rendered({"messages": [turn("user", "Q"), answer(1)]}, template)[0]
    assert warnings == ([f"Winnow can't read {kind}, {NEVER_SEEN}"] if kind else [])


@pytest.mark.parametrize(
    "message",
    [
        {"content": None, "refusal": "No"},
        {"content": [{"type": "refusal", "refusal": "No"}]},
        {"content": [{"type": "new", "text": "No"}]},
    ],
)
def test_text_in_a_refusal_or_in_a_part_of_unknown_type_is_read(message):
    assert recognise({"messages": [{"role": "assistant"} | message]}).messages == (turn("assistant", "No"),)


CALL = '{"name": "f", "arguments": {"a": 1}}'


@pytest.mark.parametrize(
    ("value", "reasoning", "content", "arguments"),
    [
        (f'<think>T {{"x"}}</think>{CALL}', 'T {"x"}', "", [{"a": 1}]),
        (f"<think>\nT\n</think>\n\nSaid [{CALL}, {CALL}]", "T", "Said", [{"a": 1}] * 2),
        (f"Said\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", None, "Said", [{"a": 1}] * 2),
        ('{"name": "f", "arguments": {"a": "</tool_call>"}}', None, "", [{"a": "</tool_call>"}]),
        ('{"name": "f", "arguments": {"a": "cu', None, "", ['{"a": "cu']),
        ('{"name": "f", "args": {"a": 1}}', None, "", [{"a": 1}]),
        ('{"name": "f", "arguments": [1, 2]}', None, "", ["[1, 2]"]),
        (json.dumps({"name": "f", "arguments": json.dumps('{"a": 1}')}), None, "", [{"a": 1}]),
    ],
)
def test_a_function_call_turn_may_hold_reasoning_text_and_any_arguments(value, reasoning, content, arguments):
    (message,) = recognise({"conversations": [{"from": "function_call", "value": value}]}).messages
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "f", "arguments": a} for a in arguments]


def test_a_function_call_turn_without_a_call_is_refused():
    with pytest.raises(ValueError, match="`function_call` is text that is not JSON"):
        recognise({"conversations": [{"from": "function_call", "value": "f(a=1)"}]})


def test_a_result_finds_its_call_in_an_earlier_turn_or_by_the_tools_name():
    late = [answer(called=[1, 2]), result(1), answer(called=[3]), result(2, tool_call_id="id2"), result(3)]
    named = [answer(called=[1, 2, 3]), *(result(n, name=f"Called{n}") for n in (3, 1, 2))]
    for messages in (late, named):
        results = [message for message in example(messages).messages if message["role"] == "tool"]
        assert [message["name"] for message in results] == [f"Called{message['content'][-1]}" for message in results]


def test_a_tools_arguments_in_mcps_spelling_and_what_it_returns_are_kept():
    (usual,) = recognise({"messages": CHAT, "tools": TOOLS}).tools
    given = {"name": "weather", "description": "Given99", "inputSchema": usual["function"]["parameters"]}
    (read,) = recognise({"messages": CHAT, "tools": [given | {"returns": "Degrees", "strict": True}]}).tools
    assert read["function"] == usual["function"] | {"returns": "Degrees"}


def test_data_md_counts_the_rows_of_each_cause_where_the_token_file_does(tmp_path):
    sizes = dict.fromkeys(("rows_available", "sequences", "tokens", "padding_tokens", "long_rows", "cut_tokens"), 9)
    records = {
        "calibration": {"rows": ["r"] * 8, "warnings": ["Pooled", "Images"], "warned_rows": {"Images": 3}},
        "heldout": {"rows": ["r"] * 2, "warnings": ["Pooled", "Images"], "warned_rows": {"Images": 1}},
        "older": {"rows": ["r"], "warnings": ["Images"]},
    }
    for name, record in records.items():
        write_tensors(tmp_path / name, {}, skipped={}, examples=[], **sizes, **record)
    samples = [
        SampleFiles("b" if name == "older" else "a", name, tmp_path / name, name != "heldout") for name in records
    ]
    expected = ["a: Pooled.", "a: Images (calibration: 3 of 8 rows; held out: 1 of 2 rows).", "b: Images."]
    assert write_data_tables(tmp_path, samples) == expected
    assert all(f"Warning: {warning}" in (tmp_path / "data.md").read_text() for warning in expected)


@pytest.mark.parametrize("name", ANY_TEMPLATE)
def test_arguments_of_every_type_pass_the_check(name):
    arguments = {
        "text": 'a "é"\n\\n\x1b',
        "on": True,
        "none": None,
        "deep": [{"n": 1e-07, "m": ["x\ty", False]}],
        "e": "",
    }
    messages = [user(1), turn("assistant", tool_calls=[{"name": "f", "arguments": arguments}]), result(3)]
    assert chat_template(name).render(example(messages)).warnings == chat_template(name).render(example(STEP)).warnings


def test_a_call_of_which_the_template_drops_an_argument_goes_in_as_text():
    first_only = sampling.template("{{ dict((call.function.arguments.items() | list)[:1]) | tojson }}")
    call = {"name": "f", "arguments": {"a": "x", "second": "Any"}}
    text, warnings = sampling.rendered({"messages": [user(1), turn("assistant", tool_calls=[call])]}, first_only)
    assert json.dumps(call) in text
    assert warnings == ["The chat template drops tool calls, so Winnow writes that as text"]


def test_a_drawn_sample_counts_its_rows_with_images_which_keep_their_digests(tmp_path):
    image = [{"type": "text", "text": "Given1"}, {"type": "image"}]
    rows = [{"messages": [turn("user", image if n < 3 else "Given1"), answer(n)]} for n in range(1, 6)]
    assert recognise(rows[0]).digest == example([user(1), answer(1)]).digest
    drawn = sampling.sample(sampling.listed(rows), sequences=5)
    tokens = Tokens.padded(drawn.sequences, 20, 0)
    write_token_file(tmp_path / "a", tokens, drawn, sampling.TOKENIZER, 5, [], revision=1)
    (warning,) = write_data_tables(tmp_path, [SampleFiles("a", "a", tmp_path / "a", True)])
    assert warning == f"a: Winnow can't read parts of type `image`, {NEVER_SEEN} (calibration: 2 of 5 rows)."
