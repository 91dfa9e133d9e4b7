import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from winnow.evaluate.extract import extract_solution
from winnow.evaluate.loops import ends_in_a_loop

DRAFT = "```python\ndef f():\n    x = 0\n    y = x\n    return y\n```"
FINAL = "```python\ndef f(): return 1\n```"
RIGHT = "def f():\n    return 1"


@pytest.mark.parametrize(
    ("answer", "solution"),
    [
        ("def f(): return 1", RIGHT),
        ("def f():\n  return 1\nassert f() == 2\nx = f()\n```\nProse", RIGHT),
        ("import os\nN = 2\ndef f():\n  return N\ndef g(a,", "import os\nN = 2\ndef f():\n    return N"),
        ("def f():\n  return 1\ndef f():\n  '''again", RIGHT),
        ("import os\ndef g(): return 1", ""),
        ("I can't do that.", ""),
        ("(" * 5000, ""),
    ],
)
def test_extraction_keeps_what_the_function_needs(answer, solution):
    assert extract_solution(answer, "f") == solution


@pytest.mark.parametrize(
    "answer",
    [
        f"<think>{DRAFT}</think>Here:\n{FINAL}",
        f"{DRAFT}\n</think>\n{FINAL}",
        f"<|channel|>analysis<|message|>\n{DRAFT}<|end|><|start|>assistant<|channel|>final<|message|>{FINAL}",
        f"[THINK]```python\nx = [/THINK]{FINAL}",
        f"{DRAFT}\nThat is wrong. Instead:\n{FINAL}",
        f"{FINAL}\nUse it so:\n```python\nimport absent\nprint(f())\n```\nIt prints:\n```\n1\n```",
        f"{FINAL}\nAgain:\n```python\ndef f():\n    x = 1",
        "Here it is: ```python\ndef f(): return 1```\nDone.",
        "1. Write:\n   ```py\n   def f():\n       return 1\n   ```\n2. Run it.",
        "Here:\r\n```Python\r\ndef f():\r\n    return 1\r\n```\r\n",
        "Here it is:\n\ndef f():\n    return 1\n\nIt returns one.",
        "```python\ndef f():\n    return 1\n\nprint(f(",
        f"analysis{DRAFT}assistantfinal{FINAL}",
        f"```\nfrom solution import f\n```\n{FINAL}",
        f"{FINAL}\nIts signature:\n```python\ndef f(): ...\n```",
        '```python title="a.py"\ndef f(): return 1\n```',
        f"```python\nx = (\n{FINAL}",
        "def f():\n    return 1\n\nOutput:\n```\n1\n```",
    ],
)
def test_a_chat_answer_gives_its_final_version(answer):
    assert extract_solution(answer, "f", is_chat=True) == RIGHT


@pytest.mark.parametrize(
    "answer", [f"<think>{FINAL}", f"<think>{FINAL}</think>I give up.", "```\n```", f"analysis{FINAL}"]
)
def test_reasoning_alone_is_no_code(answer):
    assert extract_solution(answer, "f", is_chat=True) == ""


def test_an_example_of_use_and_a_fence_in_a_docstring_change_nothing():
    code = 'def f(x):\n    """So:\n    ```\n    f(1)\n    ```\n    """\n    n = x\n    return n'
    assert extract_solution(f"```\nx = input()\n```\n```\n{code}\n```\n```\nn = f(input())\n```", "f", True) == code


def test_helpers_come_from_other_blocks():
    blocks = [
        "import math\ndef g(): return 0",
        "def g(): return math.pi",
        "def f(): return g() + h()",
        "def h(): return 0",
    ]
    namespace = {}
    exec(extract_solution("\n".join(f"```\n{block}\n```" for block in blocks), "f", is_chat=True), namespace)
    assert namespace["f"]() == pytest.approx(3.14159, abs=1e-5)


@pytest.mark.parametrize("unit", ["x = 1\n", "x = (\n", "'''\n", f"{DRAFT}\n", "```\nx =\n", "<think>", "a, "])
@pytest.mark.parametrize("is_chat", [False, True])
def test_the_work_of_parsing_is_linear_in_a_looping_answer(unit, is_chat, monkeypatch):
    parsed, parse = [], ast.parse

    def counted(text):
        parsed.append(len(text))
        return parse(text)

    monkeypatch.setattr(ast, "parse", counted)
    answer = "def f():\n    return 1\n" + unit * 2000
    extract_solution(answer, "f", is_chat)
    assert 0 < sum(parsed) <= 20 * len(answer)


@given(st.lists(st.sampled_from(["def f():", "\n", "    ", "return 1", "```", "python", "</think>", "\0", "(", "'"])))
def test_any_answer_gives_valid_code_or_none(parts):
    for is_chat in (False, True):
        solution = extract_solution("".join(parts), "f", is_chat)
        assert not solution or ast.parse(solution).body[-1].name == "f"


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        ("def f():\n" + "    # and so on\n" * 20 + "    # and", True),
        ("".join(f"assert f({n}) == {n * n}\n" for n in range(40)), True),
        ("x = " + "(" * 200, True),
        ("".join(f"{letter} = {letter * 3}()\n" for letter in "abcdefghijklmnopqrstuvwxyz") * 2, False),
        ("def f():\n    return [0, 0, 0, 0, 0", False),
        ("", False),
    ],
)
def test_a_loop_is_a_repeating_end(text, loops):
    assert ends_in_a_loop(text) == loops
