"""Grade answers with evalplus, in a separate process, and say why each failure failed."""

import json
import platform
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from winnow.errors import WinnowError
from winnow.evaluate.code.benchmarks import Task
from winnow.evaluate.code.extract import extract_solution
from winnow.evaluate.code.sandbox import ENVIRONMENT, SANDBOX_REMEDY, confined, sandbox_fault
from winnow.progress import progress
from winnow.store.files import fingerprint, read_record, write_record
from winnow.store.saves import Saves

Answer = dict[str, Any]
Verdict = dict[str, Any]

REASONS = ("wrong answer", "exception", "timeout", "no code", "cut off")

_GRADER = Path(__file__).resolve().with_name("grader.py")
_MAY_BE_LOAD = ("timeout", "killed")


class Result(NamedTuple):
    tests: str  # the last set that the solution reached: base or plus
    kind: str
    detail: str


_NO_CODE = Result("base", "no code", "the answer does not define the task's function")


class Grader:
    """A Grader runs answers against their tasks' tests, in the sandbox wherever that works."""

    def __init__(self, benchmark: str, workers: int, allow_unsandboxed: bool, saves: Saves | None = None) -> None:
        self._saves = saves or Saves()
        self._benchmark, self._workers, self._fault = benchmark, workers, sandbox_fault()
        if self._fault and not allow_unsandboxed:
            raise WinnowError(f"Grading waits for the sandbox: {self._fault}. {SANDBOX_REMEDY}")

    def check(self, tasks: Sequence[Task]) -> None:
        """Raise unless the reference solutions pass. Those that have passed on this machine are not run again."""
        machine = fingerprint(platform.node(), sys.executable, sys.version, self._fault, _GRADER.read_text("utf-8"))
        memo = platformdirs.user_cache_path("winnow") / "graders" / f"{self._benchmark}-{machine}.json"
        passed: set[str] = set()
        with suppress(OSError, WinnowError):
            passed = set(read_record(memo)["passed"])
        if not (unchecked := {key: task for task in tasks if (key := fingerprint(task)) not in passed}):
            return
        references = [
            {"task_id": task["task_id"], "code": task["prompt"] + task["canonical_solution"]}
            for task in unchecked.values()
        ]
        verdicts = self.grade(tasks, references, "check the grader")
        if failed := [verdict for verdict in verdicts if verdict["reason"]]:
            self._saves.save_record({})  # the next attempt may be on a sounder host
            raise WinnowError(
                f"The reference solution of {failed[0]['task_id']} fails ({failed[0]['detail']}), as do "
                f"{len(failed) - 1} more, so no verdict could be trusted. The answers are kept. Check the task "
                "file, or grade on a host that is less busy."
            )
        with suppress(WinnowError):  # a home that can't be written only means checking again
            write_record(memo, {"passed": sorted(passed | unchecked.keys())})

    def grade(self, tasks: Sequence[Task], answers: Sequence[Answer], description: str = "grade") -> list[Verdict]:
        """Return a verdict for each answer, in their order."""
        by_id = {task["task_id"]: task for task in tasks}
        trials = [(answer["task_id"], _solution(answer, by_id[answer["task_id"]])) for answer in answers]
        known = self._saves.record()  # by trial: its result, and whether that is final
        for is_alone in (False, True):
            waiting = [trial for trial in trials if trial[1] and not known.get(fingerprint(trial), [None, False])[1]]
            waiting = waiting if is_alone else [trial for trial in waiting if fingerprint(trial) not in known]
            title = f"{description}: timeouts again, alone" if is_alone else description
            for trial, result in self._run(by_id, waiting, 1 if is_alone else self._workers, title):
                known[fingerprint(trial)] = result, is_alone or result.kind not in _MAY_BE_LOAD
                self._saves.offer_record(lambda: known)
        results = (Result(*known[fingerprint(trial)][0]) if trial[1] else _NO_CODE for trial in trials)
        return list(map(_verdict, answers, results))

    def _run(
        self, tasks: dict[str, Task], trials: list[tuple[str, str]], workers: int, description: str
    ) -> Iterator[tuple[tuple[str, str], Result]]:
        solutions = defaultdict(list)
        for task_id, solution in dict.fromkeys(trials):
            solutions[task_id].append(solution)
        if not solutions:
            return
        command = [sys.executable, "-I", str(_GRADER), self._benchmark, str(min(workers, len(solutions)))]
        command = command if self._fault else confined(command, [_GRADER])
        with tempfile.TemporaryFile("w+") as given, tempfile.TemporaryFile("w+") as errors:
            json.dump([tasks[task_id] | {"solutions": codes} for task_id, codes in solutions.items()], given)
            given.seek(0)
            with (
                subprocess.Popen(
                    command, stdin=given, stdout=subprocess.PIPE, stderr=errors, env=ENVIRONMENT
                ) as grader,
                progress(description, len(solutions)) as bar,
            ):
                for task_id, codes in solutions.items():
                    if not (grader.stdout and (line := grader.stdout.readline())):
                        status = grader.wait()
                        errors.seek(0)
                        cause = errors.read().strip().rpartition("\n")[2] or f"exit status {status}"
                        raise WinnowError(f"The grader stopped at {task_id}: {cause}.")
                    for solution, (tests, outcome) in zip(codes, json.loads(line), strict=True):
                        yield (task_id, solution), Result(tests, *outcome)
                    bar.update()


def _solution(answer: Answer, task: Task) -> str:
    return extract_solution(answer["code"], task["entry_point"], answer.get("settings", {}).get("prompt") == "chat")


def _verdict(answer: Answer, result: Result) -> Verdict:
    """Return an answer's verdict. `plus` covers the base tests too, as in EvalPlus's scores."""
    plus = result.kind if result.kind in ("pass", "timeout") else "fail"
    base = "pass" if result.tests == "plus" else plus
    reason = {"pass": None, "killed": "exception"}.get(result.kind, result.kind)
    return {
        "task_id": answer["task_id"],
        "sample": answer.get("sample", 0),
        "base": base,
        "plus": plus,
        "reason": "cut off" if answer.get("cut_off") and base != "pass" else reason,
        "detail": result.detail,
    }
