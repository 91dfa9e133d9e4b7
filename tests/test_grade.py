import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from winnow.errors import WinnowError
from winnow.evaluate.benchmarks import find_release, parse_tasks, read_release, smoke_release
from winnow.evaluate.extract import extract_solution
from winnow.evaluate.grade import grade_answers
from winnow.evaluate.sandbox import confined, sandbox_fault

SMOKE = parse_tasks(smoke_release(), "smoke")
BENCHMARK_DATA = os.environ.get("WINNOW_BENCHMARK_DATA", str(Path(__file__).parents[2] / "shared/data/evalplus"))

needs_sandbox = pytest.mark.skipif(sandbox_fault() is not None, reason=f"{sandbox_fault()}")


def grade(benchmark, tasks, answers, allow_unsandboxed=False):
    by_id = {task["task_id"]: answer for task, answer in zip(tasks, answers, strict=True)}
    verdicts = grade_answers(benchmark, tasks, by_id, workers=2, allow_unsandboxed=allow_unsandboxed)
    return [(verdict["base"], verdict["plus"]) for verdict in verdicts]


def canonical(tasks):
    return [task["prompt"] + task["canonical_solution"] for task in tasks]


@pytest.mark.parametrize(
    ("answer", "solution"),
    [
        ("def f(): return 1", "def f():\n    return 1"),
        ("def f():\n  return 1\nassert f() == 2\nx = f()\n```\nProse", "def f():\n    return 1"),
        ("import os\nN = 2\ndef f():\n  return N\ndef g(a,", "import os\nN = 2\ndef f():\n    return N"),
        ("def f():\n  return 1\ndef f():\n  '''again", "def f():\n    return 1"),
        ("I can't do that.", ""),
        ("(" * 5000, ""),
    ],
)
def test_extraction_keeps_what_the_function_needs(answer, solution):
    assert extract_solution(answer, "f") == solution


@needs_sandbox
def test_smoke_tasks_pass_when_right_and_fail_when_wrong():
    assert grade("smoke", SMOKE, canonical(SMOKE)) == [("pass", "pass")] * 20
    assert grade("smoke", SMOKE, [task["prompt"] + "    return 0" for task in SMOKE]) == [("fail", "fail")] * 20


@needs_sandbox
def test_plus_needs_the_extra_tests_too():
    task = {**SMOKE[1], "base_input": [[2, 0, 3]], "plus_input": [[5, 0, 3]]}
    assert grade("smoke", [task], ["def clamp(value, low, high): return value"]) == [("pass", "fail")]


@needs_sandbox
@pytest.mark.parametrize(
    ("benchmark", "numbers"), [("humaneval", [0, 10, 32, 38]), ("mbpp", [2, 106, 115, 124, 737, 793])]
)
def test_published_tasks_with_special_inputs_or_oracles(benchmark, numbers):
    if (path := find_release(benchmark, BENCHMARK_DATA)) is None:
        pytest.skip("set WINNOW_BENCHMARK_DATA to a folder with EvalPlus's files")
    tasks = [task for task in parse_tasks(read_release(path), path) if int(task["task_id"].split("/")[1]) in numbers]
    assert len(tasks) >= 4
    assert set(grade(benchmark, tasks, canonical(tasks))) == {("pass", "pass")}
    wrong = [f"def {task['entry_point']}(*_): return 12345.0" for task in tasks]
    assert set(grade(benchmark, tasks, wrong)) == {("fail", "fail")}


@needs_sandbox
def test_a_runaway_answer_fails_alone():
    bodies = ["while True: pass", "import os; os._exit(0)", "bytearray(10**11)", "import os; os.write(1, b'x' * 99)"]
    tasks = SMOKE[: len(bodies) + 1]
    answers = [f"{task['prompt']}    {body}" for task, body in zip(tasks, bodies, strict=False)]
    verdicts = grade("smoke", tasks, answers + canonical(tasks[-1:]))
    assert [base == "pass" for base, _ in verdicts] == [False] * len(bodies) + [True]


@needs_sandbox
def test_the_sandbox_hides_files_environment_and_network(tmp_path, monkeypatch):
    (tmp_path / "private").write_text("x")
    monkeypatch.setenv("PRIVATE", "x")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for code in (
            f"open({str(tmp_path / 'private')!r})",
            f"open({__file__!r})",
            "import os; os.environ['PRIVATE']",
            f"import socket; socket.create_connection({listener.getsockname()}, 2)",
        ):
            command = [sys.executable, "-c", code]
            assert subprocess.run(command).returncode == 0
            assert subprocess.run(confined(command), capture_output=True).returncode == 1
    assert subprocess.run(confined([sys.executable, "-c", "import evalplus"])).returncode == 0


@needs_sandbox
def test_answers_run_inside_the_sandbox(tmp_path):
    answer = canonical(SMOKE[:1])[0].replace(
        "    return", f"    import os; os.mkdir({str(tmp_path / 'x')!r})\n    return"
    )
    assert grade("smoke", SMOKE[:1], [answer], allow_unsandboxed=True) == [("fail", "fail")]
    assert not (tmp_path / "x").exists()


def test_without_the_sandbox_nothing_runs_unless_allowed(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(WinnowError, match=r"not installed.*allow_unsandboxed=true"):
        grade("smoke", SMOKE[:1], canonical(SMOKE[:1]))
    assert grade("smoke", SMOKE[:1], canonical(SMOKE[:1]), allow_unsandboxed=True) == [("pass", "pass")]


@needs_sandbox
def test_a_grader_that_fails_the_reference_solution_gives_no_score():
    unrepeatable = {**SMOKE[0], "canonical_solution": "    return __import__('os').getpid()\n"}
    with pytest.raises(WinnowError, match="reference solution of Smoke/0 fails"):
        grade("smoke", [unrepeatable], [""])
