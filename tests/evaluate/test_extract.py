import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from winnow.evaluate.code.extract import extract_solution
from winnow.report.model_results import ends_in_a_loop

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


def result_of(solution):
    namespace = {}
    exec(solution, namespace)
    return namespace["f"]("abc")


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize(
    ("function", "example"),
    [
        ("def f(string):\n    return len(string)", "string = input()\nprint(f(string))"),
        ("def f(s, *rest, n=0, **more):\n    return len(s) + n + len(rest) + len(more)", "rest = n = more = input()"),
        ("def f(s):\n    n = len(s)\n    return n", "n = int(input())"),
        ("def f(s):\n    return sum(1 for c in s if c)", "c = input()"),
        ("def f(s):\n    return (lambda t: len(t))(s)", "t = input()"),
        ("def f(s):\n    def g():\n        return len(s)\n    return g()", "s = g = input()"),
        ("def f(s):\n    import string\n    return len(string.capwords(s))", "string = input()"),
        ("def f(s):\n    try:\n        s.x\n    except Exception as e:\n        return e and 3", "e = input()"),
        ("def f(s):\n    match len(s):\n        case n:\n            return n", "n = input()"),
        ("class A:\n    n = 1\n    m = n + 2\ndef f(s):\n    return A.m", "n = input()"),
        ("f = lambda s: len(s)", "s = input()"),
        ("def f(s):\n    return sum(map(len, list(s)))", "list = [1, 2]\nsum = f('ab')"),
        ("import string\ndef f(s):\n    return len(string.capwords(s))", "string = input()"),
        ("def f(s):\n    return max(len(s), 0)", "n, max = map(int, input().split())"),
        ("def f(s):\n    return len(s)", "f = f('ab')"),
        ("def f(s):\n    return len(s)", "from solution import f"),
    ],
)
def test_an_example_that_reuses_a_name_is_left_out(function, example, is_chat):
    answers = [f"```\n{function}\n{example}\n```", f"```\n{function}\n```\nSo:\n```\n{example}\n```"]
    for answer in answers if is_chat else [f"{function}\n{example}"]:
        assert result_of(extract_solution(answer, "f", is_chat)) == result_of(function) == 3


@pytest.mark.parametrize(
    "script",
    [
        "def f(s):\n    return N\nN = 3",
        "n = 3\ndef f(s, n=n):\n    return n",
        "n = 3\nclass A:\n    n = n\ndef f(s):\n    return A.n",
        "n = 3\nclass A:\n    n = 0\n    def get(self):\n        return n\ndef f(s):\n    return A().get()",
        "s = 'xyz'\ndef g():\n    return len([s for s in s])\ndef f(s):\n    return g()",
        "def f(s):\n    global sum\n    sum += 1\n    return sum\nsum = 2",
        "max = 3\ndef f(s):\n    return max",
        "def f(s):\n    return abs(s)\ndef abs(s):\n    return 3",
        "digits = [n for n in range(9)]\nn: int\nn = 3\ndef f(s):\n    return n",
        "T = str\ndef same(g):\n    return g\n@same\ndef f(s: T):\n    return 3",
    ],
)
def test_the_globals_that_a_function_reads_are_kept(script):
    assert result_of(extract_solution(script, "f")) == result_of(script) == 3


def test_another_block_gives_a_global_whose_name_is_local_elsewhere_and_replaces_no_builtin():
    blocks = ["n = 3\nlist = [1]", "def f(s):\n    return [n for n in list(s)] and n"]
    assert result_of(extract_solution("\n".join(f"```\n{block}\n```" for block in blocks), "f", True)) == 3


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
