"""Test what the model reads of a row of any shape."""

import json

import pytest

from winnow.data.rows.shapes import recognise
from winnow.errors import WinnowError

from sampling import TEMPLATES, listed, rendered, template

QUESTION, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
EXCHANGE = [QUESTION, ANSWER]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q", "output": "A"},
        {"Instruction ": "Q", "input": "", "Response": "A"},
        {"prompt": "Q", "completion": "A", "messages": None},
        {"prompt": [QUESTION], "completion": [ANSWER]},
        {"prompt": json.dumps([QUESTION]), "completion": json.dumps([ANSWER], indent=1)},
        {"prompt": json.dumps([QUESTION]), "completion": "A"},
        {"input": "Q", "output": json.dumps(ANSWER)},
        {"prompt": repr([QUESTION]), "completion": ANSWER},
        {"messages": repr([QUESTION]), "response": json.dumps([ANSWER])},
        {"text": json.dumps(EXCHANGE)},
        {"prompt": "Q", "body": "A"},
        {"question": "Q", "answer": "A", "id": 3, "context": float("nan")},
        {"query": "Q", "answer": "A", "lang": "c", "messages": []},
        {"messages": EXCHANGE, "source": "s"},
        {"messages": json.dumps(EXCHANGE)},
        {"messages": [QUESTION], "response": "A"},
        {"messages": EXCHANGE, "response": "A"},
        {"question": "Q", "solution": "A", "answer": 7},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}, {"type": "text"}]}, ANSWER]},
        {"conversations": [{"from": "Human", "value": "Q"}, {"from": "gpt", "value": "A"}], "tools": "[]"},
        {"trajectory": [{"role": "user", "text": "Q", "system_prompt": None}, {"role": "ai", "text": "A"}]},
    ],
)
def test_a_conversation_gets_the_template_with_one_bos_and_a_fixed_date(row):
    assert rendered(row) == ("<s>2025[user]Q</s>[assistant]A</s>", [])


def test_a_date_format_that_is_computed_gets_the_fixed_date_too():
    dated = "{% if strftime_now is defined %}{{ strftime_now('%d ' + '%B') }} {{ strftime_now(\"%Y\") }}{% endif %}"
    assert rendered({"messages": EXCHANGE}, dated)[0] == "01 January 2025"


def test_system_history_and_input_reach_the_model():
    row = {"instruction": "Q", "input": "I", "context": "C", "output": 7, "history": [["q", "a"]], "system": "S"}
    assert rendered(row)[0] == "<s>2025[system]S</s>[user]q</s>[assistant]a</s>[user]Q\n\nI\n\nC</s>[assistant]7</s>"


@pytest.mark.parametrize("answer", [1, "1", 1.0, "1.0", "B"])
def test_a_multiple_choice_answer_is_spelt_out(answer):
    row = {"question": "Q", "choices": ["x", "y"], "answer": answer, "subject": "s"}
    assert rendered(row)[0] == "<s>2025[user]Q\n\nA. x\nB. y</s>[assistant]B. y</s>"


def test_options_may_be_given_by_letter_and_an_answer_that_is_an_option_is_no_index():
    assert rendered({"question": "Q", "options": {"A": "x", "B": "y"}, "answer": "B"})[0].endswith("]B. y</s>")
    numbers = {"question": "Q", "choices": ["1", "2", "3"]}
    assert [recognise(numbers | {"answer": answer}).messages[1]["content"] for answer in ("2", 2)] == ["2", "C. 3"]


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"A": "x", "B": "y", "C": "z", "D": ""}, "B"),
        ({"c": "z", "a": "x", "b": "y"}, "b"),
        ({"Option A": "x", "Option B": "y", "Option C": "z"}, "Option B"),
        ({"choice_1": "x", "choice_2": "y", "choice_3": "z"}, "2"),
        ({"option0": "x", "option1": "y", "option2": "z"}, 1),
        ({"(A)": "x", "(B)": "y", "(C)": "z"}, "B"),
        ({"choices": {"text": ["x", "y", "z"], "label": ["1", "2", "3"]}}, "2"),
        ({"options": {"C": "z", "A": "x", "B": "y", "D": None}}, "B"),
    ],
)
def test_options_are_in_the_prompt_however_they_are_labelled(options, answer):
    expected = "<s>2025[user]Q\n\nA. x\nB. y\nC. z</s>[assistant]B. y</s>"
    row = {"Question": "Q", **options, "Answer": answer}
    assert rendered(row)[0] == expected and not listed([row]).warnings


def test_option_columns_keep_their_letters_and_are_read_beside_named_columns():
    row = {"stem": "Q", "A": "x", "B": " ", "C": "z", "key": "C"}
    found = recognise(row, {"prompt": "stem", "response": "key"})
    assert [turn["content"] for turn in found.messages] == ["Q\n\nA. x\nC. z", "C. z"]
    counted = recognise({"question": "Q", "A": "x", "B": "y", "C": "z", "answer": "1"})
    assert counted.messages[1]["content"] == "1", "it may count from 0 or from 1"


def test_passages_of_context_are_joined():
    assert recognise({"question": "Q", "context": ["p", "q"], "answer": "A"}).content == "Q\n\np\n\nq\n\nA"


def test_with_the_main_parts_named_no_other_column_is_read():
    row = {"question": "Q", "answer": "A", "tools": "drill, level", "system": "metric"}
    with pytest.raises(WinnowError, match=r"`tools` is text that is not JSON.*`columns`"):
        listed([row])
    assert recognise(row, {"prompt": "question", "response": "answer"}).content == "Q\n\nA"


def test_a_key_that_some_rows_leave_out_is_an_empty_cell():
    rows = [{"prompt": "Q"}, {"prompt": "Q", "completion": "A", "persona": "S"}, {"prompt": "q", "completion": "a"}]
    corpus = listed(rows, columns={"system": "persona"})
    assert [example.content for example in corpus.take([0, 1])] == ["S\n\nQ\n\nA", "q\n\na"]
    assert corpus.skipped == {"lacks a column": 1}
    with pytest.raises(WinnowError, match="`columns` names 'personna'"):
        listed(rows, columns={"system": "personna"})


@pytest.mark.parametrize(
    "text", ["[1, 2]", "[]", '{"role": "user", "name": "Al"}', '[{"role": "admin"}]', f"{json.dumps(EXCHANGE)} Why?"]
)
def test_other_json_in_a_cell_stays_text(text):
    assert recognise({"prompt": text, "completion": text}).content == f"{text}\n\n{text}"


@pytest.mark.parametrize("role", ["assistant", "model", "ai", "chatgpt"])
def test_messages_in_a_cell_are_read_under_every_name_of_a_role(role):
    assert recognise({"prompt": "Q", "completion": json.dumps([{"role": role, "content": "A"}])}).content == "Q\n\nA"


def test_messages_that_are_cut_off_are_refused():
    with pytest.raises(WinnowError, match="row 1: `prompt` opens as a list of messages, but is cut off"):
        listed([{"prompt": json.dumps(EXCHANGE)[:-9], "completion": "A"}])


@pytest.mark.parametrize(
    ("row", "unread"),
    [
        ({"text": "T", "Title": "H", "id": 1}, "'Title'"),
        ({"text": "T", "tags": ["a", "b"], "hint": "prime"}, "'tags', 'hint'"),
        ({"question": "Sum?", "a": "x", "b": "y", "answer": "7"}, "'a', 'b'"),
        ({"messages": EXCHANGE, "A": "x", "B": "y", "C": "z"}, "'A', 'B', 'C'"),
        ({"text": "T", "Text": "U"}, "'text'"),
        ({"text": "T", "system": "S", "译文": "这是一句很短的话"}, "'system', '译文'"),
        ({"question": "Q", "answer": "A", "steps": ["add the two numbers"]}, "'steps'"),
        ({"question": "Q", "solution": "S", "answer": 7}, "'answer'"),
        ({"messages": [QUESTION], "completion": "B"}, "'completion'"),
        ({"messages": EXCHANGE, "response": "B", "context": "C"}, "'response', 'context'"),
        ({"messages": [{"role": "system", "content": "S"}, *EXCHANGE], "system": "Z"}, "'system'"),
        ({"prompt": [QUESTION], "completion": [ANSWER], "input": "I", "reasoning": "R"}, "'input', 'reasoning'"),
    ],
)
def test_a_column_whose_content_is_not_read_is_warned_of(row, unread):
    (warning,) = listed([{"text": "first"}, row]).warnings
    assert f"not read: {unread}. " in warning


@pytest.mark.parametrize(
    "row",
    [
        {"text": "T", "id": "f" * 64, "score": 0.5, "time": "2025-01-01 10:00", "tools": "[]"},
        {"messages": EXCHANGE, "prompt": "Q", "response": "A"},
        {"question": "Q", "input": "I", "context": ["C"], "choices": ["x"], "answer": 0, "reasoning": "R"},
        {"instruction": "Q", "output": "<think>T</think>A", "history": [["q", "a"]], "system": "S"},
        {"query": "Q", "answers": [{"name": "f"}], "tools": [{"name": "f"}]},
    ],
)
def test_ids_numbers_and_repeats_are_not_warned_of(row):
    assert listed([row]).warnings == []


def test_plain_text_gets_no_template_and_one_bos():
    assert rendered({"text": "007"})[0] == rendered({"text": "<s>007</s>"})[0] == "<s>007</s>"


def test_columns_settle_an_unknown_shape_and_overrule_a_known_one():
    row = {"Title": "Q", "story": "A", "text": "T"}
    assert rendered(row, columns={"prompt": "title", "response": "story"})[0].endswith("[user]Q</s>[assistant]A</s>")
    with pytest.raises(WinnowError, match=r"row 1: its columns \('Title', 'story'\).*columns=\"\{prompt: NAME"):
        listed([{"Title": "Q", "story": "A"}])
    with pytest.raises(WinnowError, match="`columns` names 'titel', and the row's columns are 'Title'"):
        listed([row], columns={"text": "titel"})
    mixed = listed([row], columns={"text": "titel"}, columns_optional=True)
    assert (mixed.take([0])[0].text, mixed.lacked_columns) == ("T", {"titel"})


SCHEMA = {"type": "object", "properties": {"n": {"description": "N", "type": "integer"}}, "required": ["n"]}
TOOL = {"type": "function", "function": {"name": "sift", "description": "D", "parameters": SCHEMA}}
CALL = {"name": "sift", "arguments": {"n": 3}}


def calling(turn, result=None, tools=(TOOL,)):
    return {
        "messages": [QUESTION, {"role": "assistant"} | turn, result or {"role": "tool", "content": "R"}],
        "tools": tools,
    }


def as_json(row):
    return json.loads(json.dumps(row))


AGENT = as_json(calling({"content": "A", "reasoning_content": "T", "tool_calls": [{"id": "x1", "function": CALL}]}))


@pytest.mark.parametrize(
    "row",
    [
        calling({"content": "<think>\nT\n</think>\n\nA", "tool_calls": [{"id": "other", "function": CALL}]}),
        calling({"content": "A", "thinking": "T", "function_call": CALL | {"arguments": '{"n": 3}'}}),
        calling(
            {"content": "A", "reasoning": "T", "tool_calls": [CALL | {"arguments": {"n": 3, "padded": None}}]},
            {"role": "observation", "content": [{"type": "text", "text": "R"}], "tool_calls": None},
            [TOOL["function"] | {"parameters": SCHEMA | {"properties": SCHEMA["properties"] | {"padded": None}}}],
        ),
        calling(
            {
                "content": [
                    {"type": "reasoning", "value": "T"},
                    {"type": "text", "value": "A"},
                    {"type": "tool_call", "value": json.dumps(CALL)},
                ]
            },
            tools=json.dumps([TOOL]),
        ),
        calling(
            {
                "content": [
                    {"type": "thinking", "thinking": "T"},
                    {"type": "text", "text": "A"},
                    {"type": "tool_use", "id": "u", "name": "sift", "input": {"n": 3}},
                ]
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "u", "content": "R"}]},
        ),
    ],
)
def test_every_spelling_of_an_agents_turn_is_the_same_example(row):
    assert recognise(as_json(row)) == recognise(AGENT)


@pytest.mark.parametrize("data", [[{"type": "file", "name": "a.py"}], ["R"], [{"text": "R"}]])
def test_a_tools_structured_result_is_kept_as_json(data):
    for result in (
        {"role": "tool", "content": data},
        QUESTION | {"content": [{"type": "tool_result", "content": data}]},
    ):
        assert recognise({"messages": [result]}).messages == ({"role": "tool", "content": json.dumps(data)},)


def test_python_types_become_json_schema():
    kinds = {"a": "str", "b": "List[int]", "type": "float, optional", "d": "Optional[bool]"}
    tool = {"name": "sift", "description": "D", "parameters": {name: {"type": kinds[name]} for name in kinds}}
    example = recognise({"id": 1, "query": "Q", "answers": json.dumps([CALL]), "tools": json.dumps([tool])})
    schema = example.tools[0]["function"]["parameters"]
    assert [argument["type"] for argument in schema["properties"].values()] == ["string", "array", "number", "boolean"]
    assert (schema["type"], schema["required"]) == ("object", ["a", "b"])
    assert example.messages[1]["tool_calls"] == [{"id": "call00001", "type": "function", "function": CALL}]


def test_results_are_matched_to_their_calls_by_id():
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    results = [{"role": "tool", "content": "R", "tool_call_id": name} for name in "gf"]
    messages = recognise({"messages": [QUESTION, {"role": "assistant", "tool_calls": calls}, *results]}).messages
    assert [(message["name"], message["tool_call_id"]) for message in messages[2:]] == [
        ("g", "call00002"),
        ("f", "call00001"),
    ]


@pytest.mark.parametrize("name", TEMPLATES)
def test_tools_calls_and_reasoning_go_through_the_template_in_the_form_that_it_takes(name):
    turns = '[user]Q</s>[assistant][thought]T[end]A[call sift]{"n": 3}</s>[tool]R</s>'
    assert rendered(AGENT, TEMPLATES[name]) == (f"<s>[tools]{json.dumps([TOOL])}{turns}", [])


INLINE = f"<think>\nT\n</think>\n\nA\n\n{json.dumps([CALL])}"


def test_what_a_template_drops_is_written_as_text_with_a_warning():
    strict = (
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('alternate') }}"
        "{% endif %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}{% endfor %}"
    )
    text, warnings = rendered(AGENT, strict)
    assert text == f"[user]{json.dumps([TOOL])}\n\nQ[assistant]{INLINE}[user]R"
    assert [warning.split(",")[0].removeprefix("The chat template drops ") for warning in warnings] == [
        *("tool definitions", "tool calls", "tool results", "reasoning")
    ]


def test_a_base_model_reads_everything_as_text():
    assert rendered(AGENT, None)[0] == f"<s>{json.dumps([TOOL])}\n\nQ\n\n{INLINE}\n\nR</s>"


def test_a_template_that_drops_earlier_reasoning_or_later_calls_still_gets_them():
    forgetful = TEMPLATES["dict"].replace("if m.reasoning_content", "if m.reasoning_content and loop.last")
    assert rendered(AGENT, forgetful) == rendered(AGENT, TEMPLATES["dict"])
    two = calling({"tool_calls": [CALL, {"name": "toss", "arguments": {"what": "chaff"}}]})
    first_only = TEMPLATES["dict"].replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
    text, warnings = rendered(as_json(two), first_only)
    assert text.endswith('[call sift]{"n": 3}</s>[tool]R</s>[assistant][call toss]{"what": "chaff"}</s>')
    assert warnings == []


def test_a_row_that_the_template_refuses_is_reshaped_or_goes_in_as_text_or_is_named():
    single = template("{% if loop.index > 1 %}{{ raise_exception('one call') }}{% endif %}{{ call | tojson }}")
    text, warnings = rendered(as_json(calling({"tool_calls": [CALL, CALL]})), single)
    assert (text.count("[assistant][call sift]"), warnings) == (2, [])
    picky = template("{% if call.function.name == 'sift' %}{{ raise_exception('no') }}{% endif %}{{ call | tojson }}")
    text, warnings = rendered(as_json(calling({"tool_calls": [CALL, CALL]})), picky)
    assert json.dumps([CALL, CALL]) in text
    assert warnings == ["The chat template drops tool calls, so Winnow writes that as text"]
    with pytest.raises(WinnowError, match=r"rows, row 1.*roles must alternate"):
        rendered({"messages": EXCHANGE}, "{{ raise_exception('roles must alternate') }}")


def test_a_header_that_became_a_row_is_skipped_and_counted():
    corpus = listed([{"prompt": "Q", "completion": "A"}, {"prompt": "prompt", "completion": "completion"}])
    assert (len(corpus), corpus.skipped) == (1, {"repeats the header": 1})


def test_half_an_exchange_is_skipped_and_counted():
    corpus = listed([{"prompt": "Q", "completion": ""}, {"instruction": None, "output": "A"}])
    assert (len(corpus), corpus.skipped) == (0, {"no prompt or no response": 2})


def test_broken_rows_that_the_user_cannot_mend_are_counted():
    corpus = listed([{"messages": EXCHANGE}, {"messages": [{"role": "bot", "content": "x"}]}, {}], skips_faults=True)
    assert (len(corpus), corpus.skipped) == (1, {"the role 'bot' is unknown": 1, "empty": 1})
