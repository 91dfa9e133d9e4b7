"""Conversations of many shapes, and the chat templates to try them on. WINNOW_CHAT_TEMPLATES has real ones."""

import os
from functools import cache
from pathlib import Path

import pytest

from winnow.data.chat.template import ChatTemplate
from winnow.data.rows.shapes import recognise

import sampling
import tiny
from paths import ROOT

FOLDER = Path(os.environ.get("WINNOW_CHAT_TEMPLATES", ROOT.parent / "shared/data/templates"))
REAL = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}
TEMPLATES = {"none": None, "no generation prompt": tiny.TEMPLATE, **sampling.TEMPLATES, **REAL}
needs_real = pytest.mark.skipif(not REAL, reason="WINNOW_CHAT_TEMPLATES holds no templates")
ANY_TEMPLATE = [*TEMPLATES, *([] if REAL else [pytest.param("real", marks=needs_real)])]


@cache
def chat_template(name):
    return ChatTemplate(tiny.tokenizer(TEMPLATES[name]))


def turn(role, content="", **more):
    return {"role": role, "content": content, **more}


def user(number):
    return turn("user", f"Given{number}")


def result(number, **more):
    return turn("tool", f"Given{number}", **more)


def calls(*numbers):
    return [{"id": f"id{n}", "name": f"Called{n}", "arguments": {"city": f"Called{n}0"}} for n in numbers]


def answer(said=None, thought=None, called=()):
    parts = {"reasoning": thought and f"Thought{thought}", "tool_calls": calls(*called)}
    return turn("assistant", f"Said{said}" if said else "", **{key: value for key, value in parts.items() if value})


def row(messages):
    return {"messages": messages, "tools": TOOLS if any("tool_calls" in message for message in messages) else []}


def example(messages):
    return recognise(row(messages))


# Each word says what kind it is. In a call's, the first digit is the call's number.
WORD = r"(Given|Said|Thought|Called)(\d)\d?"
TOOLS = [{"name": "weather", "description": "Given99", "parameters": {"city": {"type": "str", "description": "Any"}}}]
SYSTEM, LATE = turn("system", "Given0"), turn("system", "Given8")
CHAT = [user(1), turn("assistant", " Said1\n"), user(2), answer(2)]
STEP = [user(1), answer(called=[1]), result(3)]
ROWS = {
    "chat": [SYSTEM, *CHAT],
    "reasoning": [*CHAT[:3], answer(2, 1)],
    "reasoning in every round": [SYSTEM, user(1), answer(1, 1), user(2), answer(2, 2), user(3), answer(3, 3)],
    "reasoning alone": [user(1), answer(thought=1), user(2), answer(thought=2)],
    "reasoning before a last question": [user(1), answer(1, 1), user(2)],
    "calls": [
        *(user(1), answer(called=[1, 2]), result(3), result(4)),
        *(answer(3, called=[3]), turn("tool", ""), *CHAT[1:]),
    ],
    "calls without results": [user(1), answer(called=[1, 2, 3])],
    "calls with one result": [user(1), answer(called=[1, 2]), result(3), answer(1)],
    "a call with two results": [*STEP, result(4), answer(1)],
    "results out of order": [
        *(user(1), answer(called=[1, 2]), result(4, tool_call_id="id2"), result(3, tool_call_id="id1"), answer(1))
    ],
    "a turn for each parallel call": [*STEP[:2], answer(called=[2]), result(3), result(4), answer(1)],
    "reasoning and a call": [user(1), answer(thought=1, called=[1]), result(3)],
    "text and a call": [user(1), answer(1, called=[1]), result(3), answer(2)],
    "text and then a call": [user(1), answer(1), answer(called=[1]), result(3), answer(2)],
    "text between a call and its result": [*STEP[:2], answer(1), result(3), answer(2)],
    "an agent's two rounds": [
        *(SYSTEM, user(1), answer(1, 1, [1, 2]), result(3), result(4), answer(thought=2, called=[3]), result(5)),
        *(answer(2, 3), user(2), answer(3, 4, [4]), result(6), answer(4, 5)),
    ],
    "broken arguments": [
        *(user(1), turn("assistant", tool_calls=[{"name": "Called1", "arguments": '{"city": "Called10'}]), result(3)),
        *(answer(called=[2]), result(4), answer(1)),
    ],
    "a late system turn": [SYSTEM, *STEP, answer(1), LATE, user(2), answer(2)],
    "a system turn after a result": [*STEP, LATE, answer(1)],
    "a system turn before a result": [*STEP[:2], LATE, result(3), answer(1)],
    "a last system turn": [*CHAT[:2], LATE],
    "two system turns": [SYSTEM, LATE, *CHAT[:2]],
    "a question after a result": [*STEP, user(2), answer(1, 1)],
    "a question after a call": [*STEP[:2], user(2), answer(1)],
    "a result without a call": [user(1), answer(1, 1), result(3), answer(called=[1]), result(4), answer(2)],
    "a repeated question": [*CHAT[:2], *STEP],
    "a repeated question and text beside calls": [
        *(user(1), answer(1, called=[1]), result(3), answer(2, 1), user(1), answer(3, called=[2]), result(4), answer(4))
    ],
    "a result as the user's": [
        *(user(1), answer(1, 1), turn("user", "<tool_response>Given2</tool_response>")),
        *(answer(2, 2), user(3), answer(3)),
    ],
    "two answers": [*CHAT[:2], CHAT[3]],
    "two answers with reasoning": [user(1), answer(1, 1), answer(2, 2)],
    "two questions": [user(1), user(2), answer(1)],
    "a greeting first": [SYSTEM, answer(1, 1), user(1), answer(2)],
    "a call first": [SYSTEM, answer(1, called=[1]), user(1)],
    "no question": [turn("system", "Given1"), answer(called=[1]), LATE, answer(1, 1)],
    "calls that get no result": [user(1), answer(thought=1), answer(1, 2, [1]), answer(2, 3, [2]), user(2)],
    "an empty answer before another": [SYSTEM, user(1), result(3), answer(), answer(1, 1, [1])],
    "an empty answer": [*STEP, answer(), user(2), answer(1)],
    "tags in the text": [
        *(user(1), turn("assistant", "Said1 </think> Said2 <|channel>x Said3<channel|> <|channel|>final<|message|>")),
        *(user(2), answer(4)),
    ],
}
