import ast
import os
import socket
import subprocess
import sys

import pytest

from winnow.errors import WinnowError
from winnow.evaluate.code.benchmarks import find_release, parse_tasks, read_release, smoke_release
from winnow.evaluate.code.grade import Grader, Result
from winnow.evaluate.code.sandbox import confined, sandbox_fault

from paths import ROOT

SMOKE = parse_tasks(smoke_release(), "smoke")
BENCHMARK_DATA = os.environ.get("WINNOW_BENCHMARK_DATA", str(ROOT.parent / "shared/data/evalplus"))

needs_sandbox = pytest.mark.skipif(sandbox_fault() is not None, reason=f"{sandbox_fault()}")


def verdicts(benchmark, tasks, answers, allow_unsandboxed=False, **fields):
    records = [{"task_id": task["task_id"], "code": code, **fields} for task, code in zip(tasks, answers, strict=True)]
    return Grader(benchmark, 2, allow_unsandboxed).grade(tasks, records)


def grade(*arguments, **options):
    return [(verdict["base"], verdict["plus"]) for verdict in verdicts(*arguments, **options)]


def canonical(tasks):
    return [task["prompt"] + task["canonical_solution"] for task in tasks]


def right_after(task, statement):
    """Return an answer that passes unless `statement` stops it."""
    return f"{task['prompt']}    import os, posix, socket\n    {statement}\n{task['canonical_solution']}"


@needs_sandbox
def test_smoke_tasks_pass_when_right_and_fail_when_wrong():
    assert grade("smoke", SMOKE, canonical(SMOKE)) == [("pass", "pass")] * 20
    assert grade("smoke", SMOKE, [task["prompt"] + "    return 0" for task in SMOKE]) == [("fail", "fail")] * 20
    assert {verdict["reason"] for verdict in verdicts("smoke", SMOKE, [""] * 20)} == {"no code"}


@needs_sandbox
def test_plus_needs_the_extra_tests_too():
    task = {**SMOKE[1], "base_input": [[2, 0, 3]], "plus_input": [[5, 0, 3]]}
    (verdict,) = verdicts("smoke", [task], ["def clamp(value, low, high): return value"], cut_off=True)
    assert (verdict["base"], verdict["plus"], verdict["reason"]) == ("pass", "fail", "wrong answer")
    assert verdict["detail"].startswith("plus test 1")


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
@pytest.mark.parametrize("benchmark", ["humaneval", "mbpp"])
def test_a_right_answer_passes_before_code_that_reuses_its_names(benchmark):
    if (path := find_release(benchmark, BENCHMARK_DATA)) is None:
        pytest.skip("set WINNOW_BENCHMARK_DATA to a folder with EvalPlus's files")
    tasks = parse_tasks(read_release(path), path)[23:25]
    answers = []
    for code in canonical(tasks):
        names = [node.arg for node in ast.walk(ast.parse(code)) if isinstance(node, ast.arg)]
        answers.append(code + "".join(f"\n{name} = input()" for name in (*names, "len", "range")))
    assert grade(benchmark, tasks, answers) == [("pass", "pass")] * 2


@needs_sandbox
def test_a_runaway_answer_fails_alone_and_with_its_reason(tmp_path, monkeypatch):
    (tmp_path / "planted").write_text("x")
    monkeypatch.setenv("PRIVATE", "x")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        cases = {
            "pass": (None, ""),
            "return None": ("wrong answer", "base test 1"),
            "assert False, 'mine'": ("exception", "AssertionError: mine"),
            "while True: pass": ("timeout", "too slow"),
            "import signal; signal.setitimer(0, 0); signal.pause()": ("timeout", "stopped by force"),
            "bytearray(5 * 2**30)": ("exception", "MemoryError"),
            "posix.fork() or os._exit(0)": ("exception", "Error: [Errno"),
            "posix.kill(os.getppid(), 0)": ("exception", "PermissionError"),
            "while True: os.write(1, b'x' * 2**16)": ("timeout", "too slow"),
            "while True: print('x' * 50)": ("timeout", "too slow"),
            "os.write(os.open('big', os.O_WRONLY | os.O_CREAT), b'x')": ("exception", "File too large"),
            "os._exit(0)": ("exception", "ended: status 0"),
            "raise SystemExit(0)": ("exception", "SystemExit"),
            f"os.open({str(tmp_path / 'planted')!r}, 0)": ("exception", "FileNotFoundError"),
            "os.environ['PRIVATE']": ("exception", "KeyError"),
            f"socket.create_connection({listener.getsockname()}, 0.5)": ("exception", "ConnectionRefusedError"),
            "os.write(1, b'{}')": (None, ""),
        }
        tasks = [task | {"base_input": task["base_input"][:1]} for task in SMOKE[: len(cases)]]
        graded = verdicts("smoke", tasks, map(right_after, tasks, cases), allow_unsandboxed=True)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    for (statement, (reason, detail)), verdict in zip(cases.items(), graded, strict=True):
        assert verdict["reason"] == reason and detail in verdict["detail"], (statement, verdict)


@needs_sandbox
def test_only_a_failed_answer_is_blamed_on_the_cap():
    graded = verdicts("smoke", SMOKE[:2], [canonical(SMOKE)[0] + "# and", "def clamp("], cut_off=True)
    assert [verdict["reason"] for verdict in graded] == [None, "cut off"]


@needs_sandbox
def test_a_timeout_beside_other_answers_is_tried_again_alone(monkeypatch):
    run, calls = Grader._run, []

    def crowded(self, tasks, trials, workers, description):
        calls.append(([task_id for task_id, _ in trials], workers))
        for trial, result in run(self, tasks, trials, workers, description):
            yield trial, Result("base", "timeout", "") if workers > 1 and trial[0] == "Smoke/1" else result

    monkeypatch.setattr(Grader, "_run", crowded)
    assert grade("smoke", SMOKE[:2], canonical(SMOKE[:2])) == [("pass", "pass")] * 2
    assert calls == [(["Smoke/0", "Smoke/1"], 2), (["Smoke/1"], 1)]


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


def test_without_the_sandbox_nothing_runs_unless_allowed(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(WinnowError, match=r"not installed.*allow_unsandboxed=true"):
        grade("smoke", SMOKE[:1], canonical(SMOKE[:1]))
    assert grade("smoke", SMOKE[:1], canonical(SMOKE[:1]), allow_unsandboxed=True) == [("pass", "pass")]


@needs_sandbox
def test_every_reference_solution_is_checked_once_per_machine(monkeypatch):
    grader, checked, grade_all = Grader("smoke", 2, False), [], Grader.grade

    def counted(self, tasks, answers, description):
        checked.append(len(answers))
        return grade_all(self, tasks, answers, description)

    monkeypatch.setattr(Grader, "grade", counted)
    for count in (2, 2, 3):
        grader.check(SMOKE[:count])
    monkeypatch.setattr("platform.node", lambda: "another host")
    grader.check(SMOKE[:3])
    assert checked == [2, 1, 3]
    unrepeatable = {**SMOKE[2], "canonical_solution": "    return __import__('os').getpid()\n"}
    for _ in range(2):
        with pytest.raises(WinnowError, match="reference solution of Smoke/2 fails"):
            grader.check([*SMOKE[:2], unrepeatable])
